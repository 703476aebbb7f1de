"""The interface of a metric."""

from abc import ABC, abstractmethod

import numpy as np

from capcli.evaluation.metrics.corpus import Candidates, References


class Metric(ABC):
    """A metric defined by per-candidate statistics that are additive over images."""

    max_score = 1.0

    def __init__(self, references: References) -> None:
        self.references = references

    @abstractmethod
    def compute_statistics(self, candidates: Candidates) -> np.ndarray:
        """Return additive statistics of shape (candidates, S)."""

    @abstractmethod
    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Compute named scores (...) from summed statistics (..., S).

        Scores are on coco-caption's scale. NaN marks an undefined score.
        """
