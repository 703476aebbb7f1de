"""The hashes of a model's training images, which let `evaluate` exclude those images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from capcli.dataset.duplicates import select_informative_views
from capcli.dataset.records import Record


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """The content keys and perceptual hashes that a model stores for its training images."""

    short_keys: np.ndarray  # the first 60 bits of content keys: enough to identify a file
    hashes: tuple[bytes, ...] = ()  # perceptual hashes, for detecting duplicates

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> TrainingImages:
        views = [view for record in records for view in select_informative_views(record)]
        keys = _truncate_keys(dict.fromkeys(view.key for view in views))
        return cls(keys, tuple(view.phash for view in views if view.phash))

    def __or__(self, other: TrainingImages) -> TrainingImages:
        keys = np.union1d(self.short_keys, other.short_keys)
        return TrainingImages(keys, self.hashes + other.hashes)

    def match_records(self, records: Sequence[Record]) -> np.ndarray:
        """Return a boolean mask (N,) of the records that have a view with a matching key."""
        indexed_keys = [(i, view.key) for i, record in enumerate(records) for view in record.views]
        is_match = np.isin(_truncate_keys(key for _, key in indexed_keys), self.short_keys)
        return np.bincount([i for i, _ in indexed_keys], is_match, len(records)) > 0


class TrainingProvenance(NamedTuple):
    """The dataset and images that a model was trained on."""

    dataset: str
    fingerprint: str
    images: TrainingImages
    # The images used to select its epoch or decoding parameters, including those of its initial
    # models. None for a model file that predates this field.
    validation_images: TrainingImages | None = None


def _truncate_keys(keys: Iterable[str]) -> np.ndarray:
    return np.array([int(key[:15], 16) for key in keys], np.int64)
