"""ROUGE-L (Lin 2004) as in coco-caption: the F-score of the best precision and best recall."""

import numpy as np

from capcli.evaluation.metrics.base import Metric
from capcli.evaluation.metrics.corpus import Candidates, Sentences

_BETA = 1.2
_PAIR_BATCH_SIZE = 2048


class RougeL(Metric):
    """Statistics: the candidate's score, and 1."""

    def compute_statistics(self, candidates: Candidates) -> np.ndarray:
        references = self.references
        candidate, reference = candidates.pairs
        lcs_lengths = np.zeros(len(candidate))
        length_order = np.argsort(references.lengths[reference])  # to minimize padding
        for start in range(0, len(length_order), _PAIR_BATCH_SIZE):
            batch = length_order[start : start + _PAIR_BATCH_SIZE]
            lcs_lengths[batch] = _compute_lcs_lengths(
                _pad_sentences(candidates, candidate[batch], -1),
                _pad_sentences(references, reference[batch], -2),
            )
        precision = candidates.compute_max_per_candidate(
            lcs_lengths / candidates.lengths[candidate].clip(1)
        )
        recall = candidates.compute_max_per_candidate(
            lcs_lengths / references.lengths[reference].clip(1)
        )
        scores = (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision).clip(1e-12)
        return np.column_stack([scores, np.ones_like(scores)])

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {"ROUGE-L": totals[..., 0] / totals[..., 1]}


def _pad_sentences(sentences: Sentences, indices: np.ndarray, pad_value: int) -> np.ndarray:
    """Return the tokens of the sentences at `indices` as a padded array (T, pairs)."""
    lengths = sentences.lengths[indices]
    positions = np.arange(lengths.max())[:, None]
    is_token = positions < lengths
    padded = np.full(is_token.shape, pad_value, np.int32)
    padded[is_token] = sentences.tokens[(sentences.starts[indices] + positions)[is_token]]
    return padded


def _compute_lcs_lengths(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute longest common subsequence lengths (pairs,) of padded token arrays (T, pairs).

    The dynamic programming table is filled one row at a time for all pairs. Rows are
    non-decreasing, so a cumulative maximum replaces the dependency on the left neighbor.
    """
    row = np.zeros((len(second) + 1, second.shape[1]), np.int32)
    for tokens in first:
        np.maximum(row[1:], row[:-1] + (second == tokens), out=row[1:])
        np.maximum.accumulate(row, axis=0, out=row)
    return row[-1]
