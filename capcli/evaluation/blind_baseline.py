"""The blind baseline, which predicts the same training text for every image.

It scores high on medical reports, because they are very similar to each other.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from capcli.config.task import CAPTIONS
from capcli.dataset.records import Record
from capcli.evaluation.bootstrap import SIGNIFICANCE_LEVEL, Measurement
from capcli.evaluation.captions import CaptionScorer, compute_selection_score
from capcli.evaluation.metrics.corpus import MAX_NGRAM_ORDER
from capcli.evaluation.result import BlindBaseline
from capcli.progress import Reporter

_MAX_CHARACTERS = 1_000_000  # bounds the samples of training texts and of references
_SHORTLIST_SIZE = 24


def select_blind_text(
    training: Sequence[Record], validation: Sequence[Record], tokenizer: str
) -> str:
    """Shortlist training texts by approximate BLEU, and return the best on validation."""
    references = [record.captions for record in validation or training]
    stride = math.ceil(
        4 * sum(len(text) for texts in references for text in texts) / _MAX_CHARACTERS
    )
    scorer = CaptionScorer(references[::stride], tokenizer=tokenizer)
    tokenized_references = [list(map(scorer.tokenize, texts)) for texts in scorer.references]
    document_frequencies = Counter(
        ngram
        for image_tokens in tokenized_references
        for ngram in set().union(*map(_extract_ngrams, image_tokens))
    )
    mean_reference_length = fmean(
        len(tokens) for image_tokens in tokenized_references for tokens in image_tokens
    )

    def estimate_log_bleu(text: str) -> float:
        tokens, matches = scorer.tokenize(text), [0.01] * MAX_NGRAM_ORDER
        for ngram in _extract_ngrams(tokens):
            matches[len(ngram) - 1] += document_frequencies.get(ngram, 0)
        log_precision = fmean(
            math.log(match_count / max(1, len(tokens) - n)) for n, match_count in enumerate(matches)
        )
        return log_precision + min(0, 1 - mean_reference_length / max(1, len(tokens)))

    def compute_exact_score(text: str) -> float:
        return compute_selection_score(
            scorer.measure([text] * len(tokenized_references)).compute_scores()
        )

    candidates = _list_candidate_texts(training)
    shortlist = sorted(candidates, key=estimate_log_bleu, reverse=True)[:_SHORTLIST_SIZE]
    return max(dict.fromkeys([*shortlist, candidates[0]]), key=compute_exact_score)


def compare_with_blind_baseline(
    scorer: CaptionScorer,
    measurement: Measurement,
    blind_text: str,
    uses_image: bool,
    reporter: Reporter,
) -> BlindBaseline:
    """Test a system against the constant prediction `blind_text`.

    Varied texts can outscore it without using the image, so `beaten` also requires `uses_image`,
    the result of the permutation test.
    """
    blind_measurement = scorer.measure([blind_text] * scorer.image_count)
    differences = measurement.compare(blind_measurement)
    monitored_differences = {
        name: delta for name, delta in differences.items() if name in CAPTIONS.monitors
    }
    failed_metrics = [
        f"{name} ({delta.difference:+.1f}, p = {delta.p_value:.2f})"
        for name, delta in (monitored_differences or differences).items()
        if delta.difference <= 0 or delta.p_value >= SIGNIFICANCE_LEVEL
    ]
    if failed_metrics:
        reporter.note(
            "The model does not beat the blind baseline, which gives every image the same "
            f"training text, on {', '.join(failed_metrics)}."
        )
    is_beaten = uses_image and bool(differences) and not failed_metrics
    return BlindBaseline(blind_text, blind_measurement.compute_scores(), differences, is_beaten)


def _list_candidate_texts(training: Sequence[Record]) -> list[str]:
    """Return texts by descending frequency: the top 100, then a strided sample of the rest."""
    counts = Counter(text for record in training for text in record.captions)
    texts = [text for text, _ in counts.most_common()]
    return texts[:100] + texts[100 :: math.ceil(sum(map(len, texts)) / _MAX_CHARACTERS)]


def _extract_ngrams(tokens: list[str]) -> set[tuple[str, ...]]:
    shifted = [tokens[start:] for start in range(MAX_NGRAM_ORDER)]
    return {
        ngram for n in range(1, MAX_NGRAM_ORDER + 1) for ngram in zip(*shifted[:n], strict=False)
    }
