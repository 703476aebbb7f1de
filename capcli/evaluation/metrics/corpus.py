"""Sentences of token ids as flat arrays, with their n-grams counted and matched once."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

MAX_NGRAM_ORDER = 4


class NGrams(NamedTuple):
    """One entry per distinct n-gram of each sentence, sorted by `key`."""

    key: np.ndarray  # hash of the n-gram and the sentence's image index
    gram: np.ndarray  # 64-bit hash of the n-gram alone
    sentence: np.ndarray
    order: np.ndarray  # n - 1
    count: np.ndarray  # type: ignore[assignment]


class Sentences:
    """Token ids in one flat array, with each sentence's image."""

    def __init__(self, sentences: Sequence[Sequence[int]], images: np.ndarray) -> None:
        self.images = images
        self.lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.tokens = np.fromiter(chain.from_iterable(sentences), np.int64, self.lengths.sum())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.starts[index] :][: self.lengths[index]]

    @cached_property
    def ngrams(self) -> NGrams:
        sentence_indices, position = expand_ranges(np.zeros_like(self.lengths), self.lengths)
        remaining = self.lengths[sentence_indices] - position
        tokens = self.tokens.astype(np.uint64)
        hashes = np.zeros_like(tokens)
        hashes_by_order, sentences_by_order = [], []
        for order in range(MAX_NGRAM_ORDER):
            hashes = _hash_integers(hashes + np.roll(tokens, -order))
            hashes_by_order.append(hashes[remaining > order])
            sentences_by_order.append(sentence_indices[remaining > order])
        gram, sentence = np.concatenate(hashes_by_order), np.concatenate(sentences_by_order)
        orders = np.repeat(
            np.arange(MAX_NGRAM_ORDER, dtype=np.int8), list(map(len, hashes_by_order))
        )
        key = gram + _hash_integers(~self.images.astype(np.uint64))[sentence]
        # Hashes are far apart, so a small offset only breaks ties between equal keys, by sentence.
        _, first_indices, image = np.unique(self.images, return_index=True, return_inverse=True)
        index_in_image = (np.arange(len(self)) - first_indices[image]).astype(np.uint64)
        sort_order = np.argsort(key + index_in_image[sentence])
        key, sentence = key[sort_order], sentence[sort_order]
        run_starts = np.flatnonzero(mark_run_starts(key) | mark_run_starts(sentence))
        entry_indices = sort_order[run_starts]
        counts = np.diff(run_starts, append=len(key))
        return NGrams(
            key[run_starts],
            gram[entry_indices],
            sentence[run_starts],
            orders[entry_indices],
            counts,
        )

    def sum_by_order(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per n-gram entry into an array (sentences, MAX_NGRAM_ORDER)."""
        cells = self.ngrams.sentence * MAX_NGRAM_ORDER + self.ngrams.order
        return np.bincount(cells, values, len(self) * MAX_NGRAM_ORDER).reshape(-1, MAX_NGRAM_ORDER)


class References(Sentences):
    """Each image's references. `ids` maps words to token ids, for metrics that need words."""

    def __init__(
        self,
        sentences_by_image: Sequence[Sequence[Sequence[int]]],
        ids: Mapping[str, int] | None = None,
    ) -> None:
        self.counts = np.fromiter(map(len, sentences_by_image), np.int64, len(sentences_by_image))
        self.first_indices = np.cumsum(self.counts) - self.counts
        self.ids = {} if ids is None else ids
        images = np.repeat(np.arange(len(sentences_by_image)), self.counts)
        super().__init__(list(chain.from_iterable(sentences_by_image)), images)


class Candidates(Sentences):
    """Sentences to score, each against one image's references. An image may have several."""

    def __init__(
        self, sentences: Sequence[Sequence[int]], images: np.ndarray, references: References
    ) -> None:
        super().__init__(sentences, images)
        self.references = references

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The (candidate, reference) indices of each candidate with each reference of its image."""
        references = self.references
        return expand_ranges(references.first_indices[self.images], references.counts[self.images])

    @cached_property
    def matches(self) -> tuple[np.ndarray, np.ndarray]:
        """The (candidate, reference) indices of n-gram entries that match within an image."""
        keys = self.references.ngrams.key
        left = np.searchsorted(keys, self.ngrams.key, "left")
        return expand_ranges(left, np.searchsorted(keys, self.ngrams.key, "right") - left)

    def compute_max_per_candidate(self, values: np.ndarray) -> np.ndarray:
        """Reduce `values`, one per entry of `pairs`, to the maximum per candidate."""
        return np.maximum.reduceat(values, np.flatnonzero(mark_run_starts(self.pairs[0])))


def expand_ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Expand the ranges [start, start + size) into arrays of (range index, element)."""
    range_ids = np.repeat(np.arange(len(sizes)), sizes)
    return range_ids, np.arange(len(range_ids)) + (starts - (np.cumsum(sizes) - sizes))[range_ids]


def mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the elements that differ from their predecessor, and of the first."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """Apply a bijective 64-bit hash made of odd multipliers and xorshifts."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return values ^ (values >> np.uint64(32))
