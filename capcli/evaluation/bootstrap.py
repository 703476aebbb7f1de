"""Scores from additive statistics, with a cluster bootstrap for intervals and paired tests."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

RESAMPLE_COUNT = 1000
SIGNIFICANCE_LEVEL = 0.05

Scores = dict[str, float | None]  # None marks an undefined score
Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """The difference between two systems' scores on the same examples."""

    difference: float
    interval: Interval
    p_value: float


class AdditiveMetric(Protocol):
    max_score: float  # before the multiplication by 100

    def compute_scores(self, totals: np.ndarray) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True)
class Measurement:
    """One system's per-example statistics, from which scores and intervals are computed."""

    statistics: dict[AdditiveMetric, np.ndarray]  # each (examples, S)
    groups: np.ndarray  # (examples,) labels; examples that share one are resampled together

    @cached_property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    def select_examples(self, indices: Sequence[int]) -> Measurement:
        selected = {metric: rows[indices] for metric, rows in self.statistics.items()}
        return Measurement(selected, self.groups[indices])

    def stack_statistics(self) -> np.ndarray:
        """Concatenate the statistics of all metrics into one (examples, columns) array."""
        return np.hstack(list(self.statistics.values()))

    def score_totals(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Compute each score, times 100, from sums (..., columns) of `stack_statistics` rows."""
        ends = np.cumsum([rows.shape[1] for rows in self.statistics.values()])
        return {
            name: 100 * value
            for metric, total in zip(self.statistics, np.split(totals, ends[:-1], -1), strict=True)
            for name, value in metric.compute_scores(total).items()
        }

    def compute_scores(self) -> Scores:
        return to_scores(self.score_totals(self.stack_statistics().sum(0)))

    def compute_example_scores(self) -> dict[str, np.ndarray]:
        return self.score_totals(self.stack_statistics())

    def compute_intervals(self) -> dict[str, Interval]:
        """Compute 95% confidence intervals. Fewer than two groups give none."""
        scores = self.compute_scores()
        max_scores = {
            name: 100 * metric.max_score
            for metric, rows in self.statistics.items()
            for name in metric.compute_scores(rows[0])
        }
        return {
            name: _compute_interval(np.clip((scores[name] or 0) + errors, 0, max_scores[name]))
            for name, errors in self._errors.items()
        }

    def compare(self, other: Measurement) -> dict[str, Difference]:
        """Run a two-sided paired bootstrap test, with the same resamples for both systems."""
        scores, other_scores = self.compute_scores(), other.compute_scores()
        # Even a gain in every group has this probability under the null hypothesis.
        min_p_value = 0.5 ** (self.group_count - 1)
        differences = {}
        for name in self._errors:
            errors = self._errors[name] - other._errors[name]
            observed = (scores[name] or 0) - (other_scores[name] or 0)
            extreme_count = int((np.abs(errors) >= abs(observed)).sum())
            p_value = max((extreme_count + 1) / (RESAMPLE_COUNT + 1), min_p_value)
            differences[name] = Difference(observed, _compute_interval(observed + errors), p_value)
        return differences

    @cached_property
    def _errors(self) -> dict[str, np.ndarray]:
        """Each score's deviation from its observed value, in each resample of the groups."""
        group_count = self.group_count
        if group_count < 2:
            return {}
        rows = self.stack_statistics()
        _, group_indices, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        group_totals = sum_rows_by_index(rows, group_indices)
        generator = np.random.default_rng(0)
        multiplicities = (
            np.bincount(generator.integers(group_count, size=group_count), None, group_count)
            for _ in range(RESAMPLE_COUNT)
        )
        resampled = self.score_totals(np.stack([row @ group_totals for row in multiplicities]))
        observed = self.score_totals(rows.sum(0))
        # Bootstrap intervals are too narrow on few or unequal groups. This factor turns normal
        # errors into Student's t, with degrees of freedom from Kish's effective sample size.
        effective_count = max(2, sizes.sum() ** 2 / (sizes**2).sum())
        scale = np.sqrt(effective_count / generator.chisquare(effective_count - 1, RESAMPLE_COUNT))
        return {name: scale * (values - observed[name]) for name, values in resampled.items()}


@dataclass(frozen=True)
class MeanMeasurement(Measurement):
    """The mean scores of several systems, such as one model's seeds, on the same images."""

    members: Sequence[Measurement]

    @classmethod
    def from_members(cls, members: Sequence[Measurement]) -> MeanMeasurement:
        return cls(members[0].statistics, members[0].groups, members)

    def compute_scores(self) -> Scores:
        return self._aggregate_member_scores(statistics.fmean)

    def compute_standard_deviations(self) -> Scores:
        """Compute sample standard deviations across members. A single member gives none."""
        return self._aggregate_member_scores(statistics.stdev) if len(self.members) > 1 else {}

    def _aggregate_member_scores(self, aggregate: Callable[[list[float]], float]) -> Scores:
        member_scores = [member.compute_scores() for member in self.members]
        return {
            name: None
            if first_score is None
            else aggregate([scores[name] or 0 for scores in member_scores])
            for name, first_score in member_scores[0].items()
        }

    @cached_property
    def _errors(self) -> dict[str, np.ndarray]:
        return {
            name: np.mean([member._errors[name] for member in self.members], 0)
            for name in self.members[0]._errors
        }


def to_scores(values: dict[str, np.ndarray]) -> Scores:
    """Convert scalar arrays to floats, and NaN to None."""
    return {name: None if math.isnan(value) else float(value) for name, value in values.items()}


def sum_rows_by_index(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Sum the rows (N, S) that share an index (N,), into an array (max index + 1, S)."""
    return np.column_stack([np.bincount(indices, column) for column in rows.T])


def _compute_interval(values: np.ndarray) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
