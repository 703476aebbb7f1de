"""Corpus BLEU-1 to 4 (Papineni et al. 2002)."""

import numpy as np

from capcli.evaluation.metrics.base import Metric
from capcli.evaluation.metrics.corpus import MAX_NGRAM_ORDER, Candidates

# coco-caption's smoothing constants. They determine the score of a single short caption.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


class Bleu(Metric):
    """Statistics: matched n-grams (4), candidate n-grams (4), the closest reference length."""

    def compute_statistics(self, candidates: Candidates) -> np.ndarray:
        entry, reference_entry = candidates.matches
        max_reference_counts = np.zeros_like(candidates.ngrams.count)
        np.maximum.at(max_reference_counts, entry, self.references.ngrams.count[reference_entry])
        matched_counts = candidates.sum_by_order(
            np.minimum(candidates.ngrams.count, max_reference_counts)
        )
        candidate_counts = np.maximum(candidates.lengths[:, None] - np.arange(MAX_NGRAM_ORDER), 0)

        candidate, reference = candidates.pairs
        lengths = self.references.lengths[reference]
        # Sort by length difference, then by length, so that ties select the shorter reference.
        sort_keys = np.abs(lengths - candidates.lengths[candidate]) << 32 | lengths
        closest_lengths = -candidates.compute_max_per_candidate(-sort_keys) & 0xFFFFFFFF
        return np.column_stack([matched_counts, candidate_counts, closest_lengths])

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        length_ratio = (totals[..., MAX_NGRAM_ORDER] + _NUMERATOR_EPSILON) / (
            totals[..., -1] + _DENOMINATOR_EPSILON
        )
        brevity_penalty = np.exp(np.minimum(1 - 1 / length_ratio, 0))
        return {
            f"BLEU-{n}": brevity_penalty * mean
            for n, mean in _compute_mean_precisions(totals).items()
        }


class BleuWithoutBrevityPenalty(Bleu):
    """BLEU without the brevity penalty, as reported by the captioning papers of 2015."""

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {f"BLEU-{n}-noBP": mean for n, mean in _compute_mean_precisions(totals).items()}


def _compute_mean_precisions(totals: np.ndarray) -> dict[int, np.ndarray]:
    precisions = (totals[..., :MAX_NGRAM_ORDER] + _NUMERATOR_EPSILON) / (
        totals[..., MAX_NGRAM_ORDER:-1] + _DENOMINATOR_EPSILON
    )
    return {n: precisions[..., :n].prod(-1) ** (1 / n) for n in range(1, MAX_NGRAM_ORDER + 1)}
