"""Data leakage detection: examples whose image, duplicate or group trained or selected a model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capcli.config.task import QUESTIONS
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.duplicates import has_group, label_connected_records
from capcli.dataset.records import Record, View
from capcli.dataset.training_images import TrainingImages, TrainingProvenance
from capcli.errors import CapcliError, format_truncated_list
from capcli.evaluation.lineage import get_validation_images, trace_lineage
from capcli.progress import Reporter
from capcli.workspace.layout import ModelSource, Workspace


class LeakCheck(NamedTuple):
    records: list[Record]  # those to score
    shared_count: int = 0  # scored images that a benchmark's own splits put on both sides
    selection_records: frozenset[Record] = frozenset()  # scored val records that selected a model


def exclude_leaked_records(
    records: list[Record],
    dataset: Dataset,
    origins: Mapping[ModelSource, TrainingProvenance],
    workspace: Workspace,
    reporter: Reporter,
) -> LeakCheck:
    """Exclude the `records` of one split that any of the models was trained or selected on.

    The train split is scored in full, and so is a model's own val split. Raises CapcliError if no
    record remains.
    """
    if not records or records[0].split == "train":
        return LeakCheck(records)
    validation_sets = [
        get_validation_images(origin, workspace, model, reporter)
        for model, origin in origins.items()
    ]
    index = _OverlapIndex(
        records,
        [*dataset.records, *_load_origin_records(dataset, origins, workspace)],
        [*(origin.images for origin in origins.values()), *validation_sets],
    )
    # A benchmark is scored in full, as in papers. Some ask new questions about training images.
    is_benchmark = dataset.header.official or (
        dataset.header.task is QUESTIONS
        and all(origin.fingerprint == dataset.header.fingerprint for origin in origins.values())
    )
    is_val = records[0].split == "val"
    in_train = index.find_linked_to_split(dataset, "train") & is_benchmark
    in_val = index.find_linked_to_split(dataset, "val") & (is_benchmark and not is_val)
    is_leaked, is_shared, is_selection = np.zeros((3, len(records)), bool)
    for origin, validation_images in zip(origins.values(), validation_sets, strict=True):
        trained, selected = map(index.find_linked_to_images, (origin.images, validation_images))
        is_leaked |= trained & ~in_train
        is_shared |= (trained & in_train) | (selected & in_val)
        if is_val and (origin.dataset == dataset.name or selected.all()):
            is_selection |= selected
        else:
            is_leaked |= selected & ~in_val

    _report_leaks(records, is_leaked, reporter)
    shared_count = len({record.image for record in compress(records, is_shared & ~is_leaked)})
    if shared_count:
        reporter.note(
            f"{shared_count:,} of these images, or duplicates of them, are in the training or "
            "validation split too. The predefined splits are kept, so they are scored."
        )
    selection_records = frozenset(compress(records, is_selection & ~is_leaked))
    return LeakCheck(list(compress(records, ~is_leaked)), shared_count, selection_records)


def describe_selection_bias(selection_count: int) -> str:
    return (
        f"{selection_count:,} of these examples are validation data that selected a model, so its "
        "scores are optimistic. Report scores on a test split."
    )


class _OverlapIndex:
    """Links the scored records with other records, and with the images that models recorded."""

    def __init__(
        self,
        scored: Sequence[Record],
        others: Sequence[Record],
        image_sets: Sequence[TrainingImages],
    ) -> None:
        self._records, self._scored_count = [*scored, *others], len(scored)
        hashes = list(dict.fromkeys(phash for images in image_sets for phash in images.hashes))
        hash_records = [Record("", (View(Path(), phash=phash),), None) for phash in hashes]
        self._labels, hash_labels = np.split(
            label_connected_records(self._records + hash_records), [len(self._records)]
        )
        self._hash_labels = dict(zip(hashes, hash_labels.tolist(), strict=True))

    def find_linked_to_images(self, images: TrainingImages) -> np.ndarray:
        """Return a mask of the scored records that are linked to any of `images`."""
        hash_labels = [self._hash_labels[phash] for phash in images.hashes]
        return self._mask_labels(
            np.append(self._labels[images.match_records(self._records)], hash_labels)
        )

    def find_linked_to_split(self, dataset: Dataset, split: str) -> np.ndarray:
        """Return the same mask for a split of the dataset whose records come first in `others`."""
        indices = [i for i, record in enumerate(dataset.records) if record.split == split]
        return self._mask_labels(self._labels[self._scored_count :][indices])

    def _mask_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.isin(self._labels[: self._scored_count], labels)


def _load_origin_records(
    dataset: Dataset, origins: Mapping[ModelSource, TrainingProvenance], workspace: Workspace
) -> list[Record]:
    """Load the models' other datasets, which have the group ids that model files omit."""
    names = {origin.dataset for origin in origins.values()}
    names |= {config.dataset for model in origins for config in trace_lineage(model).values()}
    records = []
    for name in sorted(names.intersection(workspace.list_datasets()) - {dataset.name}):
        with suppress(CapcliError):
            records += Dataset.load(workspace.get_dataset_path(name)).records
    return records


def _report_leaks(records: Sequence[Record], is_leaked: np.ndarray, reporter: Reporter) -> None:
    images = dict.fromkeys(record.image for record in compress(records, is_leaked))
    advice = ""
    if any(map(has_group, records)):
        advice = " To ignore cases, run `capcli preprocess` with --group-by none."
    if is_leaked.all():
        raise CapcliError(
            f"The model was trained or validated on all {len(images):,} of these images, on their "
            "duplicates or on their cases, so a score would be invalid. Choose another split or "
            f"dataset.{advice}"
        )
    if images:
        reporter.note(
            f"The model was trained or validated on {len(images):,} of these images, on their "
            "duplicates or on their cases. The scores exclude "
            f"{format_truncated_list([path.name for path in images], 3)}.{advice}"
        )
