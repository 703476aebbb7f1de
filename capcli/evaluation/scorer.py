"""The scoring interface shared by `evaluate`, `score`, validation and the SCST reward."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np

from capcli.config.evaluation import CaptionMetricOptions
from capcli.config.task import Task
from capcli.dataset.records import Record
from capcli.evaluation.bootstrap import Measurement
from capcli.evaluation.permutation import run_permutation_test
from capcli.evaluation.result import Comparison, Evaluation
from capcli.progress import SILENT, Reporter


class Scorer(ABC):
    """Built once from the references, then measures any number of systems."""

    setup_seconds = 0.0
    image_count: int

    @classmethod
    @abstractmethod
    def from_records(cls, records: Sequence[Record], options: CaptionMetricOptions) -> Self:
        """Build a scorer for `records`, with linked records in the same resampling group."""

    @abstractmethod
    def measure(self, texts: Sequence[str], indices: np.ndarray | None = None) -> Measurement:
        """Measure `texts[i]` against the references of example `indices[i]`, by default `i`."""

    @abstractmethod
    def get_strata(self) -> Sequence[Hashable]:
        """Return a value per example that is equal where the inputs differ only in the image."""

    @abstractmethod
    def get_signature_parts(self) -> list[str]:
        """Return the `key:value` strings that describe the references and tokenization."""

    @abstractmethod
    def compute_task_fields(
        self,
        texts: Sequence[str],
        reporter: Reporter,
        training: Sequence[Record],
        is_training_dataset: bool,
    ) -> dict[str, Any]:
        """Compute the task-specific `Evaluation` fields. Arguments are as in `evaluate_texts`."""

    def evaluate_texts(
        self,
        texts: Sequence[str],
        settings: Sequence[str],
        others: Sequence[tuple[str, Sequence[str]]] = (),
        reporter: Reporter = SILENT,
        training: Sequence[Record] = (),
        is_training_dataset: bool = False,
    ) -> tuple[Evaluation, Measurement]:
        """Score `texts`, with confidence intervals, paired tests and the permutation test.

        Args:
            texts: One prediction per example.
            settings: `key:value` strings to append to the signature.
            others: The name and predictions of each system to compare with.
            reporter: Receives warnings.
            training: The dataset's training records, for baselines and diversity statistics.
            is_training_dataset: Whether the model was trained on `training`.

        Returns:
            The evaluation, and the per-example statistics that it was computed from.
        """

        def measure_pairs(output_indices: np.ndarray, reference_indices: np.ndarray) -> Measurement:
            return self.measure([texts[index] for index in output_indices], reference_indices)

        start_time = time.perf_counter()
        measurement = self.measure(texts)
        scores = measurement.compute_scores()
        seconds = self.setup_seconds + time.perf_counter() - start_time
        if measurement.group_count == 1 < len(texts):
            reporter.note(
                f"All {len(texts):,} examples are in one group, such as a patient or an image. "
                "Confidence intervals and significance tests need at least two groups."
            )
        evaluation = Evaluation(
            images=self.image_count,
            scores=scores,
            signature="|".join(
                [f"capcli:{version('capcli')}", *self.get_signature_parts(), *settings]
            ),
            groups=measurement.group_count,
            intervals=measurement.compute_intervals(),
            comparisons=[
                Comparison.from_measurements(measurement, name, self.measure(other_texts))
                for name, other_texts in others
            ],
            permutation=run_permutation_test(measurement, self.get_strata(), measure_pairs),
            score_seconds=seconds,
            **self.compute_task_fields(texts, reporter, training, is_training_dataset),
        )
        return evaluation, measurement


def create_scorer(
    task: Task, records: Sequence[Record], options: CaptionMetricOptions | None = None
) -> Scorer:
    scorer_class: type[Scorer] = resolve_name(task.scorer)
    return scorer_class.from_records(records, options or CaptionMetricOptions())
