"""Tune a model's length penalty and n-gram blocking after training.

The default decoding parameters suit captions. On reports they stop after a sentence or two, or
repeat one sentence indefinitely.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from capcli.config.decoding import DecodingConfig, SearchDefaults
from capcli.dataset.records import Record
from capcli.evaluation.captions import CaptionScorer, compute_selection_score
from capcli.inference.predictions import Caption
from capcli.inference.search.beam import normalize_log_prob
from capcli.limits import MAX_BEAM
from capcli.models.model_file import Model
from capcli.progress import Reporter
from capcli.training.validation import Validator

_LENGTH_PENALTIES = (0.7, 1.0, 1.2, 1.5, 2.0, 3.0)
# In tokens. The first size blocks only repetition loops; None suits templated reports.
_NO_REPEAT_NGRAM_SIZES = (12, 6, 4, 3, None)
_LOOP_NGRAMS = (12, 24, 48)
_LENGTH_TOLERANCE = 0.1


class _Trial(NamedTuple):
    settings: SearchDefaults
    length_ratio: float  # mean output length / mean reference length
    score: float

    def describe(self) -> str:
        return (
            f"--length-penalty {self.settings.length_penalty:g} "
            f"--no-repeat-ngram {self.settings.no_repeat_ngram or 0}. "
            f"Outputs have {self.length_ratio:.0%} of the references' length."
        )


def tune_decoding(model: Model, validator: Validator, reporter: Reporter) -> SearchDefaults:
    """Return the best-scoring settings among those whose output length is near the references'."""
    records = validator.records
    records = records[:: max(1, len(records) // (100 if model.base else 500))]
    ngram_sizes = _NO_REPEAT_NGRAM_SIZES[:2] if model.base else _NO_REPEAT_NGRAM_SIZES
    trials = _run_trials(model, validator, records, ngram_sizes, reporter)
    min_deviation = min(abs(trial.length_ratio - 1) for trial in trials)
    tolerance = max(_LENGTH_TOLERANCE, min_deviation + _LENGTH_TOLERANCE / 2)
    candidates = [trial for trial in trials if abs(trial.length_ratio - 1) <= tolerance]
    best = max(candidates, key=lambda trial: trial.score)
    reporter.note(f"Chosen on validation, and saved in the model: {best.describe()}")
    return best.settings


def match_training_length(
    model: Model, validator: Validator, training: Sequence[Record], reporter: Reporter
) -> SearchDefaults:
    """Return settings that block only repetition loops and match the training texts' length.

    No validation score is used.
    """
    sample_size = 10 if model.base else 100
    records = training[:: math.ceil(len(training) / sample_size)]
    texts = [model.vocabulary.encode(text) for record in training for text in record.captions]
    # Blocking an n-gram that a training text repeats would corrupt a templated report.
    size = next((n for n in _LOOP_NGRAMS if not any(_has_repeat(t, n) for t in texts)), None)
    trials = _run_trials(model, validator, records, [size], reporter)
    # Memorized texts are identical under every penalty, so ties go to the neutral value 1.
    best = min(trials, key=lambda t: (abs(t.length_ratio - 1), abs(t.settings.length_penalty - 1)))
    reporter.note(f"Matched to the training texts, and saved in the model: {best.describe()}")
    return best.settings


def _has_repeat(tokens: Sequence[int], ngram_size: int) -> bool:
    ngrams = [tuple(tokens[i : i + ngram_size]) for i in range(len(tokens) - ngram_size + 1)]
    return len(set(ngrams)) < len(ngrams)


def _run_trials(
    model: Model,
    validator: Validator,
    records: Sequence[Record],
    ngram_sizes: Sequence[int | None],
    reporter: Reporter,
) -> list[_Trial]:
    scorer = CaptionScorer([record.captions for record in records])
    reference_length = fmean(len(scorer.tokenize(text)) for r in records for text in r.captions)
    trials = []
    with reporter.task("Tuning decoding parameters", len(ngram_sizes)) as advance:
        for ngram_size in ngram_sizes:
            # The penalty only ranks the finished texts, so one search serves all its values.
            decoding = DecodingConfig(no_repeat_ngram=ngram_size).model_copy(
                update={"count": MAX_BEAM}
            )
            hypotheses = validator.decode(model, records, decoding)
            for penalty in _LENGTH_PENALTIES:
                texts = [_select_best_text(captions, penalty) for captions in hypotheses]
                ratio = fmean(len(scorer.tokenize(text)) for text in texts) / reference_length
                settings = SearchDefaults(length_penalty=penalty, no_repeat_ngram=ngram_size)
                trials.append(
                    _Trial(
                        settings,
                        ratio,
                        compute_selection_score(scorer.measure(texts).compute_scores()),
                    )
                )
            advance(1)
    return trials


def _select_best_text(captions: Sequence[Caption], penalty: float) -> str:
    return max(
        captions,
        key=lambda caption: normalize_log_prob(caption.log_prob, len(caption.tokens), penalty),
    ).text
