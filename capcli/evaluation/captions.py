"""Scoring of untokenized captions against untokenized references. Scores are times 100."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any, Self

import numpy as np

from capcli.config.evaluation import DEFAULT_METRICS, CaptionMetricOptions
from capcli.config.task import CAPTIONS
from capcli.dataset.duplicates import label_connected_records
from capcli.dataset.records import Record
from capcli.errors import UsageError
from capcli.evaluation.bootstrap import Measurement, Scores
from capcli.evaluation.metrics import METRICS
from capcli.evaluation.metrics.corpus import Candidates, References
from capcli.evaluation.metrics.diversity import (
    compute_diversity,
    compute_top_caption_fraction,
    format_collapse_warning,
)
from capcli.evaluation.scorer import Scorer
from capcli.progress import Reporter
from capcli.text.scoring_tokens import SCORING_TOKENIZERS, UNSPACED_SCRIPTS, uses_script


class CaptionScorer(Scorer):
    """Computes BLEU, ROUGE-L, CIDEr-D and METEOR, tokenizing the references only once."""

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        metrics: Sequence[str] | None = None,
        tokenizer: str = "auto",
        append_end_token: bool = False,  # scores the end of the sentence as an extra token
        groups: np.ndarray | None = None,  # a label per image; by default each is its own group
    ) -> None:
        start_time = time.perf_counter()
        check_metrics(metrics)
        if tokenizer == "auto":
            is_unspaced = uses_script(
                [text for texts in references for text in texts], UNSPACED_SCRIPTS
            )
            tokenizer = "mixed" if is_unspaced else "ptb"
        self.references, self.metrics = references, metrics or DEFAULT_METRICS
        self.tokenizer, self.tokenize = tokenizer, SCORING_TOKENIZERS[tokenizer]
        self.image_count = len(references)
        self._groups = np.arange(len(references)) if groups is None else groups
        self._end_tokens = [""] if append_end_token else []
        self._token_ids: defaultdict[str, int] = defaultdict(count().__next__)
        encoded = [[self._encode(text) for text in texts] for texts in references]
        self._references = References(encoded, self._token_ids)
        self._metrics = [
            metric_class(self._references)
            for name, metric_class in METRICS.items()
            if name in self.metrics
        ]
        self.setup_seconds = time.perf_counter() - start_time

    @classmethod
    def from_records(cls, records: Sequence[Record], options: CaptionMetricOptions) -> Self:
        references = [record.captions for record in records]
        return cls(
            references, options.metrics, options.tokenizer, groups=label_connected_records(records)
        )

    def measure(self, texts: Sequence[str], indices: np.ndarray | None = None) -> Measurement:
        if indices is None:
            indices = np.arange(self.image_count)
        assert len(texts) == len(indices)
        token_ids = {text: self._encode(text) for text in dict.fromkeys(texts)}
        candidates = Candidates([token_ids[text] for text in texts], indices, self._references)
        return Measurement(
            {metric: metric.compute_statistics(candidates) for metric in self._metrics},
            self._groups[indices],
        )

    def get_strata(self) -> Sequence[Hashable]:
        return [None] * self.image_count

    def get_signature_parts(self) -> list[str]:
        min_count, max_count = (aggregate(map(len, self.references)) for aggregate in (min, max))
        return [
            f"tokenizer:{self.tokenizer}",
            f"images:{len(self.references)}",
            f"references:{min_count}"
            if min_count == max_count
            else f"references:{min_count}-{max_count}",
        ]

    def compute_task_fields(
        self,
        texts: Sequence[str],
        reporter: Reporter,
        training: Sequence[Record],
        is_training_dataset: bool,
    ) -> dict[str, Any]:
        if warning := format_collapse_warning(compute_top_caption_fraction(texts), len(texts)):
            reporter.note(warning)
        training_texts = (
            (text for record in training for text in record.captions)
            if is_training_dataset
            else None
        )
        lengths = {"reference_length": float(self._references.lengths.mean())}
        return {"diversity": compute_diversity(texts, self.tokenize, training_texts) | lengths}

    def _encode(self, text: str) -> list[int]:
        return list(map(self._token_ids.__getitem__, self.tokenize(text) + self._end_tokens))


def compute_selection_score(scores: Scores) -> float:
    """Combine the monitored scores into one, weighting each metric's relative gain equally."""
    return math.prod(1 + (scores[name] or 0) for name in CAPTIONS.monitors)


def check_metrics(metrics: Sequence[str] | None) -> None:
    if metrics is not None and (not metrics or set(metrics) - set(METRICS)):
        raise UsageError(f"Invalid --metrics {list(metrics)}. Choose from {', '.join(METRICS)}.")
