"""Inference of each row's group from column names and values, across all tables of a source."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from capcli.annotations.rows import Row
from capcli.annotations.schema import roles
from capcli.annotations.schema.cell_parsing import format_cell, normalize_id
from capcli.annotations.schema.identifiers import (
    ColumnProfile,
    ValueFormat,
    find_identifier_evidence,
    has_category_name,
    is_case_prefix,
)
from capcli.annotations.source import NOT_USED, Source
from capcli.dataset.duplicates import label_components
from capcli.errors import format_truncated_list
from capcli.media.archive import EmbeddedPath

_MAX_CONFLICT_FRACTION = 0.05  # of images with several values; above it, a column describes rows
_MAX_NESTED_GROUPS = 5  # mean count of groups that a column with no identifier name may merge
_MIN_PLACEHOLDER_RATIO = 10  # image count of a placeholder, relative to the next most frequent
_PATH_PREFIX = re.compile(r"(.+)[-_ ][^-_ /\\]*$")
_NAMED_REASON = "its name is that of a patient, case or study column"

_Selection = list[tuple[ColumnProfile, str]]  # the columns to group by, each with its reason


def assign_groups(rows: list[Row], source: Source) -> list[Row]:
    """Return `rows` with their final groups, and report the columns used and why.

    The rows arrive with the groups of `--group-by`, or of a column with a known name.
    """
    if source.get_explicit_column("group") or "group" not in source.roles:
        return rows
    if source.is_disabled("group") or source.content_type == "sources":
        return _remove_groups(rows, source)
    named_columns = source.columns.get("group", [])
    if named_columns and (placeholder := _find_placeholder(rows)):
        source.reporter.note(f"Not grouping by {named_columns[0]}: it is always {placeholder!r}.")
        rows, named_columns = _remove_groups(rows, source), []
    images = _ImageTable(rows)
    named = images.build_profile(", ".join(named_columns), [row.group for row in rows])
    selection = [(named, _NAMED_REASON)] if named else []
    # A user must be able to override an inferred group, and no unit is coarser than a patient.
    if source.accepts_option("group_by") and not any(map(roles.is_patient_name, named_columns)):
        selection = _select_columns(selection, images, source)
    if not selection:
        return rows
    if [column for column, _ in selection] != [named]:
        rows = images.apply_groups([column for column, _ in selection])
        names = [column.name for column, _ in selection]
        unused = [*source.columns.get(NOT_USED, ()), *named_columns]
        source.columns[NOT_USED] = [name for name in unused if name not in names]
        source.columns["group"] = names
        source.inferred_groups.extend(column.name for column, _ in selection if column is not named)
    _report_groups(rows, selection, images, source)
    return rows


class _ImageTable:
    """The distinct images of the rows. Column statistics count images, not captions."""

    def __init__(self, rows: list[Row]) -> None:
        indices: dict[Hashable, int] = {}
        self.rows = rows
        self.image_indices = [
            indices.setdefault((row.image or row.id or row.location, row.split), len(indices))
            for row in rows
        ]
        self.count = len(indices)
        self.texts: list[tuple[str, ...]] = [()] * self.count
        self.paths = [""] * self.count
        for index, row in zip(reversed(self.image_indices), reversed(rows), strict=True):
            if row.captions and not row.question:  # equal answers do not relate two images
                self.texts[index] = row.captions
            if row.image and not isinstance(row.image, EmbeddedPath):
                self.paths[index] = row.image
        self.directories = [path.replace("\\", "/").rpartition("/")[0] for path in self.paths]

    def build_profile(self, name: str, cells: Sequence[object]) -> ColumnProfile | None:
        """Profile one cell per row. Return None if the cells do not describe whole images."""
        if not any(cells) or any(isinstance(cell, list | dict) for cell in cells):
            return None
        normalized = {cell: normalize_id(format_cell(cell)).casefold() for cell in set(cells)}
        values: dict[int, str] = {}
        conflicts = set()
        for index, cell in zip(self.image_indices, cells, strict=True):
            if (value := normalized[cell]) and values.setdefault(index, value) != value:
                conflicts.add(index)
        if not values or len(conflicts) > _MAX_CONFLICT_FRACTION * len(values):
            return None
        return ColumnProfile(name, values, self.texts, self.directories)

    def build_path_profiles(self) -> Iterator[ColumnProfile]:
        """Yield the directories, then the paths without their last token, such as `_view2.jpg`."""
        prefixes = (match[1] if (match := _PATH_PREFIX.match(p)) else "" for p in self.paths)
        for name, cells in (("directory", self.directories), ("file name prefix", prefixes)):
            if values := {index: cell.casefold() for index, cell in enumerate(cells) if cell}:
                yield ColumnProfile(name, values, self.texts, self.directories)

    def label_images(self, columns: Sequence[ColumnProfile]) -> np.ndarray:
        return label_components(self.count, (list(column.values.items()) for column in columns))

    def count_groups(self, columns: Sequence[ColumnProfile]) -> int:
        return len(np.unique(self.label_images(columns)))

    def apply_groups(self, columns: Sequence[ColumnProfile]) -> list[Row]:
        """Name each connected component by its lowest value in the last, coarsest column."""
        labels = self.label_images(columns).tolist()
        names: dict[int, str] = {}
        for column in columns:
            values = defaultdict(list)
            for index, value in column.values.items():
                values[labels[index]].append(value)
            names |= {label: min(members) for label, members in values.items()}
        return [
            replace(row, group=names.get(labels[index]))
            for index, row in zip(self.image_indices, self.rows, strict=True)
        ]


def _select_columns(selection: _Selection, images: _ImageTable, source: Source) -> _Selection:
    """Extend `selection` with the unused identifier columns that relate more images."""
    profiles = [
        _remove_placeholder(profile)
        for name in _list_candidate_names(images.rows, source)
        if (profile := images.build_profile(name, [row.cells.get(name) for row in images.rows]))
    ]
    candidates = [
        (profile, reason) for profile in profiles if (reason := find_identifier_evidence(profile))
    ]
    candidates.sort(key=lambda pair: (not _can_merge_groups(pair[0]), -pair[0].value_count))
    for column, reason in candidates:
        column = replace(column, name=column.name.strip())
        selected = [profile for profile, _ in selection]
        group_count = images.count_groups(selected)
        merged_count = images.count_groups([*selected, column])
        if selection and 2 * merged_count < images.count_groups([column]):
            # The columns are not nested, as when each patient's studies are numbered from 1.
            if selection[0][1] == _NAMED_REASON and not selected[0].has_high_cardinality:
                selection = [(column, reason)]
        elif group_count == images.count or (
            merged_count < group_count
            and _can_merge_groups(column)
            and (column.has_identifier_name or group_count <= _MAX_NESTED_GROUPS * merged_count)
        ):
            selection = [*selection, (column, reason)]
    if images.count_groups([profile for profile, _ in selection]) < images.count:
        return selection
    if prefix := next(filter(is_case_prefix, images.build_path_profiles()), None):
        return [*selection, (prefix, f"images with one {prefix.name} share their text")]
    if ambiguous := next(
        (profile.name.strip() for profile in profiles if _is_ambiguous(profile)), None
    ):
        source.reporter.note(
            f"Rows with one value of {ambiguous} share their text, but it looks like a category "
            f"and does not group them. If it names patients, add --group-by {ambiguous!r}."
        )
    return selection


def _list_candidate_names(rows: Sequence[Row], source: Source) -> list[str]:
    """Return the unused columns that may be identifiers, spelled as in the rows' cells."""
    unused = {name for name in source.columns.get(NOT_USED, ()) if not has_category_name(name)}
    if not unused:
        return []
    headers = dict.fromkeys(tuple(row.cells) for row in rows)
    names = dict.fromkeys(name for header in headers for name in header)
    return [name for name in names if name.strip() in unused]


def _can_merge_groups(column: ColumnProfile) -> bool:
    """Return whether `column` may merge groups. A plain number or word may be their attribute."""
    return column.has_identifier_syntax or column.value_format is ValueFormat.CODE


def _is_ambiguous(column: ColumnProfile) -> bool:
    return column.value_format is ValueFormat.WORD and column.determines_text


def _remove_placeholder(column: ColumnProfile) -> ColumnProfile:
    """Treat a value like `unknown` or `-1` as empty, if it is far more frequent than any other."""
    (value, count), *others = Counter(column.values.values()).most_common(2)
    if not others or count < _MIN_PLACEHOLDER_RATIO * others[0][1] or _is_real_id(value):
        return column
    return replace(column, values={i: v for i, v in column.values.items() if v != value})


def _is_real_id(value: str) -> bool:
    return value != "-1" and bool(re.search("[1-9]", value))


def _find_placeholder(rows: Sequence[Row]) -> str | None:
    """Return the group of all rows, if it is like the `ANON` or `0000` of an anonymizer."""
    groups = {row.group or "" for row in rows}
    if len(groups) > 1 or len({row.name for row in rows}) < 3:
        return None
    return None if _is_real_id(group := groups.pop()) else group


def _remove_groups(rows: list[Row], source: Source) -> list[Row]:
    source.columns.setdefault(NOT_USED, []).extend(source.columns.pop("group", ()))
    return [row if row.group is None else replace(row, group=None) for row in rows]


def _report_groups(
    rows: Sequence[Row], selection: _Selection, images: _ImageTable, source: Source
) -> None:
    groups = {i: row.group for i, row in zip(images.image_indices, rows, strict=True) if row.group}
    group_count = len(set(groups.values()))
    if group_count == len(groups):
        return
    reasons = " and by ".join(f"{column.name} ({reason})" for column, reason in selection)
    message = (
        f"Grouping {len(groups):,} images into {group_count:,} groups by {reasons}. Random splits "
        "keep a group together, and confidence intervals resample groups."
    )
    if source.inferred_groups and (blanks := [row.location for row in rows if row.group is None]):
        message += f" Rows with no value are in no group: {format_truncated_list(blanks, 3)}."
    advice = " --group-by names another column, and --group-by none disables grouping."
    source.reporter.note(message + source.get_advice("group_by", advice))
