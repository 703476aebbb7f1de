"""CIDEr-D (Vedantam et al. 2015), with document frequencies from the scored references."""

import numpy as np

from capcli.evaluation.metrics.base import Metric
from capcli.evaluation.metrics.corpus import (
    MAX_NGRAM_ORDER,
    Candidates,
    References,
    Sentences,
    mark_run_starts,
)

_SIGMA = 6.0


class CiderD(Metric):
    """Statistics: the candidate's score, and 1."""

    max_score = 10.0

    def __init__(self, references: References) -> None:
        super().__init__(references)
        ngrams = references.ngrams
        self._log_image_count = np.log(len(references.counts))
        is_new_key = mark_run_starts(ngrams.key)
        self._ngram_hashes, inverse, frequencies = np.unique(
            ngrams.gram[is_new_key], return_inverse=True, return_counts=True
        )
        self._idf = self._log_image_count - np.log(frequencies)
        idf = self._idf[inverse][np.cumsum(is_new_key) - 1]
        self._weights, self._norms = _compute_tfidf(references, idf)

    def compute_statistics(self, candidates: Candidates) -> np.ndarray:
        references = self.references
        weights, norms = _compute_tfidf(candidates, self._get_idf(candidates.ngrams.gram))
        entry, reference_entry = candidates.matches
        candidate, order = candidates.ngrams.sentence[entry], candidates.ngrams.order[entry]
        reference = references.ngrams.sentence[reference_entry]

        reference_weights = self._weights[reference_entry]
        cosine = np.minimum(weights[entry], reference_weights) * reference_weights
        cosine /= norms[candidate, order] * self._norms[reference, order]
        length_difference = candidates.lengths[candidate] - references.lengths[reference]
        total = np.bincount(
            candidate, cosine * np.exp(-(length_difference**2) / (2 * _SIGMA**2)), len(candidates)
        )
        scores = 10 * total / MAX_NGRAM_ORDER / references.counts[candidates.images]
        return np.column_stack([scores, np.ones_like(scores)])

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        # With one image, every n-gram is in every document and has an idf of zero.
        nan_factor = 1.0 if len(self.references.counts) > 1 else np.nan
        return {"CIDEr-D": nan_factor * totals[..., 0] / totals[..., 1]}

    def _get_idf(self, ngram_hashes: np.ndarray) -> np.ndarray:
        """Look up each n-gram's idf. An unseen n-gram has a document frequency of 1."""
        idf = np.full(len(ngram_hashes), self._log_image_count)
        if len(self._ngram_hashes):
            # Sorted queries make the binary search faster.
            unique_hashes, inverse = np.unique(ngram_hashes, return_inverse=True)
            indices = np.searchsorted(self._ngram_hashes, unique_hashes)[inverse].clip(
                max=len(self._ngram_hashes) - 1
            )
            is_known = self._ngram_hashes[indices] == ngram_hashes
            idf[is_known] = self._idf[indices[is_known]]
        return idf


def _compute_tfidf(sentences: Sentences, idf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tf-idf weight of each n-gram entry, and norms (sentences, MAX_NGRAM_ORDER)."""
    weights = sentences.ngrams.count * idf
    norms = np.sqrt(sentences.sum_by_order(weights**2))
    return weights, np.where(norms > 0, norms, 1)
