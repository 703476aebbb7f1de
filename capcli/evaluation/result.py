"""Result types of `evaluate`, `score` and `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from capcli.dataset.records import ImageId, Record, View
from capcli.evaluation.bootstrap import Difference, Interval, Measurement, Scores
from capcli.evaluation.permutation import PermutationResult


@dataclass(frozen=True)
class Example:
    """One image or question, with a system's prediction and the references."""

    id: ImageId
    views: Sequence[View]
    caption: str
    references: Sequence[str]
    question: str = ""

    @classmethod
    def from_record(cls, record: Record, text: str) -> Example:
        return cls(record.id, record.views, text, record.captions, record.question)


@dataclass(frozen=True)
class Comparison:
    """Another system's scores on the same images, with the paired test."""

    name: str
    scores: Scores
    differences: dict[str, Difference]  # the scored system minus this one

    @classmethod
    def from_measurements(
        cls, measurement: Measurement, name: str, other: Measurement
    ) -> Comparison:
        return cls(name, other.compute_scores(), measurement.compare(other))


@dataclass(frozen=True)
class BlindBaseline:
    """The scores of one training text that is predicted for every image."""

    text: str
    scores: Scores
    differences: dict[str, Difference]  # the scored system minus this baseline
    beaten: bool  # by the paired test on BLEU-4, ROUGE-L and CIDEr-D, and the permutation test


@dataclass(frozen=True)
class QuestionSubset:
    """The accuracy on one question type."""

    questions: int
    accuracy: float
    baseline: float  # the accuracy of the most frequent answer


@dataclass(frozen=True)
class BreakdownPart:
    """The scores of the examples that have one value in the `--by` column."""

    count: int
    scores: Scores
    intervals: dict[str, Interval]


@dataclass(frozen=True)
class Breakdown:
    column: str
    parts: dict[str, BreakdownPart]  # by value


@dataclass(frozen=True)
class Evaluation:
    """A system's scores on one set of images. All are times 100."""

    images: int
    scores: Scores
    signature: str
    groups: int = 0  # the independent units, such as patients, that intervals and tests resample
    intervals: dict[str, Interval] = field(default_factory=dict)
    diversity: dict[str, float | None] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    permutation: PermutationResult | None = None
    baselines: dict[str, Scores] = field(default_factory=dict)
    blind: BlindBaseline | None = None
    questions: int | None = None
    subsets: dict[str, QuestionSubset] = field(default_factory=dict)
    by: Breakdown | None = None
    perplexity: float | None = None
    seen_in_training: int = 0  # examples excluded because a model was trained or selected on them
    kept_though_seen: int = 0  # scored images that a benchmark also has in train or val
    used_for_selection: int = 0  # scored examples of the val split that selected a model
    unfinished_runs: list[str] = field(default_factory=list)
    decode_seconds: float = 0.0
    score_seconds: float = 0.0


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seed. Scores, parameters and seconds are their means."""

    name: str
    runs: list[str]
    settings: dict[str, Any]  # the hyperparameters that differ between groups
    parameters: int
    train_seconds: float
    scores: Scores
    deviations: Scores  # standard deviations across seeds
    differences: dict[str, Difference]  # this group minus the first
    is_finished: bool = True  # an unfinished run is always a group of its own


@dataclass(frozen=True)
class RunTable:
    """The result of `compare`."""

    dataset: str
    split: str
    images: int
    groups: list[RunGroup]
    signature: str
    seen_in_training: int = 0  # examples excluded because a run was trained or selected on them
    used_for_selection: int = 0  # scored examples of the val split that selected a run's model
    unfinished_runs: list[str] = field(default_factory=list)  # excluded from all means
