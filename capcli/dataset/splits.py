"""Assignment of records to the training, validation and test splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from capcli.config.task import CAPTIONS, QUESTIONS, Task
from capcli.dataset.duplicates import has_group, label_connected_records
from capcli.dataset.records import SPLITS, UNLABELLED, Record, Skipped
from capcli.errors import CapcliError, format_truncated_list

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_CASES = 5000

_Component = list[int]  # the indexes of records that must share a split


def drop_leaked_records(records: Sequence[Record]) -> tuple[list[Record], list[Skipped]]:
    """Keep a file that is listed in two splits only in the later one, so it is not trained on.

    Questions keep their splits, because a new question about a training image is a valid test.

    Returns:
        The remaining records, and the skipped files.
    """
    latest_by_key: dict[str, Record] = {}
    for split in SPLITS:
        # An unlabelled image is never scored, so a labelled duplicate is not a leak.
        latest_by_key.update((r.key, r) for r in records if r.split == split and r.captions)
    remaining = []
    skipped: list[Skipped] = []
    for record in records:
        duplicate = latest_by_key.get(record.key)
        if (
            duplicate
            and record.captions
            and not duplicate.question
            and record.split not in (None, duplicate.split)
        ):
            reason = (
                f"in {record.split}, but the same image as {duplicate.image} in {duplicate.split}"
            )
            skipped.extend(Skipped(str(path), reason) for path in record.paths)
        else:
            remaining.append(record)
    return remaining, skipped


def check_groups(records: Sequence[Record]) -> None:
    """Raise `CapcliError` if explicit splits divide a group that `--group-by` defines."""
    first_by_group: dict[str, Record] = {}
    for record in records:
        if record.group is not None and record.split and record.captions:
            first = first_by_group.setdefault(record.group, record)
            if first.split != record.split:
                descriptions = [
                    f"{r.image.name} (group {r.group!r}) in {r.split}" for r in (first, record)
                ]
                raise CapcliError(
                    f"One group is in two splits: {format_truncated_list(descriptions)}. "
                    "Move it to one split, or leave out --group-by."
                )


def assign_splits(records: Sequence[Record], task: Task = CAPTIONS) -> list[Record]:
    """Keep explicit splits, and assign the others by a hash that is stable as rows are added."""
    labelled = [record for record in records if record.captions]
    explicit_splits = {record.split for record in records}
    # Validation images may be held out of an explicit training split, but test images may not.
    random_splits = [split for split in ("test", "val") if split not in explicit_splits]
    if "train" in explicit_splits and "test" in random_splits:
        random_splits.remove("test")

    splits = [record.split for record in labelled]
    components = _find_components(labelled, include_groups=True)
    for component in components:  # connected records inherit an explicit split
        component_splits = {splits[i] for i in component}
        latest_split = next(
            (split for split in reversed(SPLITS) if split in component_splits), None
        )
        for i in component:
            splits[i] = splits[i] or latest_split
    if _has_test_train_overlap(components, splits):  # then validation may overlap too
        if task is QUESTIONS:
            components = [[i] for i in range(len(labelled))]
        else:
            components = _find_components(labelled, include_groups=False)
        names = [
            {f"{labelled[i].key} {labelled[i].question}" for i in component}
            for component in components
        ]
    else:
        names = [_get_component_names([labelled[i] for i in component]) for component in components]

    hashed_components = sorted(
        (max(map(_hash_to_unit_interval, component_names)), labelled[component[0]].key, component)
        for component, component_names in zip(components, names, strict=True)
    )
    for bucket_index, split in enumerate(random_splits):
        candidates = [
            (hash_value, component)
            for hash_value, _, component in hashed_components
            if {splits[i] for i in component} <= {None, "train"}
        ]
        capacity = MAX_HELD_OUT_CASES
        for component in _select_hash_bucket(candidates, bucket_index * HELD_OUT_FRACTION):
            capacity -= len({labelled[i].paths for i in component})
            if capacity < 0:
                break
            for i in component:
                splits[i] = split

    assigned_splits = iter(splits)
    return [
        replace(
            r, split=(next(assigned_splits) or "train") if r.captions else r.split or UNLABELLED
        )
        for r in records
    ]


def describe_split_overlap(records: Sequence[Record]) -> list[str]:
    """Return notes that count the held-out images with a duplicate or a group in training."""
    labelled = [record for record in records if record.captions]
    notes = []
    reported: set[tuple[str | None, Path]] = set()
    for include_groups, description in (
        (False, "are in training too, or a duplicate is"),
        (True, "have their case in training"),
    ):
        if include_groups and not any(map(has_group, labelled)):
            break
        pairs = list(
            zip(labelled, label_connected_records(labelled, include_groups).tolist(), strict=True)
        )
        training_by_label = {label: record for record, label in pairs if record.split == "train"}
        overlaps = {
            (record.split, record.image): dict.fromkeys(
                [record.image.name, training_by_label[label].image.name]
            )
            for record, label in pairs
            if record.split != "train" and label in training_by_label
            if (record.split, record.image) not in reported
        }
        reported |= overlaps.keys()
        if overlaps:
            counts = Counter(split for split, _ in overlaps)
            count_text = " and ".join(f"{count:,} {split}" for split, count in counts.items())
            examples = format_truncated_list(
                [" with ".join(names) for names in overlaps.values()], 3
            )
            notes.append(
                f"The explicit splits are kept, so {count_text} images {description}: {examples}."
            )
    return notes


def truncate_splits(records: Sequence[Record], limit: int | None) -> list[Record]:
    """Return the records of the first `limit` images or cases of each split."""
    seen: dict[str | None, set[tuple[Path, ...]]] = defaultdict(set)
    selected = []
    for record in records:
        images = seen[record.split]
        if limit is None or record.paths in images or len(images) < limit:
            images.add(record.paths)
            selected.append(record)
    return selected


def _find_components(records: Sequence[Record], include_groups: bool) -> list[_Component]:
    members = defaultdict(list)
    for index, label in enumerate(label_connected_records(records, include_groups).tolist()):
        members[label].append(index)
    return list(members.values())


def _get_component_names(records: Sequence[Record]) -> set[str]:
    """Return the names whose hashes assign a component. More names make holding out less likely."""
    names = {r.key if r.group is None else f"group {r.group}" for r in records}
    patients = {f"patient {v.patient_hash}" for r in records for v in r.views if v.patient_hash}
    has_one_group = len(names) == 1 and records[0].group is not None
    return patients if patients and not has_one_group else names


def _has_test_train_overlap(components: list[_Component], splits: list[str | None]) -> bool:
    """Return whether most test records are connected to a training record, as in VQA-RAD."""
    training_components = [
        component for component in components if any(splits[i] == "train" for i in component)
    ]
    return 2 * sum(
        splits[i] == "test" for component in training_components for i in component
    ) > splits.count("test")


def _select_hash_bucket(candidates: list[tuple[float, _Component]], low: float) -> list[_Component]:
    selected = [
        component
        for hash_value, component in candidates
        if low <= hash_value < low + HELD_OUT_FRACTION
    ]
    if len(selected) in (0, len(candidates)):  # too few components: the bucket has none or all
        return [candidates[0][1]] if len(candidates) > 1 else []
    return selected


def _hash_to_unit_interval(name: str) -> float:
    """Hash `name` to [0, 1).

    Training has the top of the interval, and a component uses its maximum hash, so merging
    components never moves a record out of training.
    """
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6]) / 2**48
