"""Annotation rows and their conversion to records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any

from capcli.annotations.path_resolver import LABEL_STUDIO_URL, ImageLocator
from capcli.annotations.source import Source
from capcli.dataset.records import Fields, ImageId, Record, View, is_caption
from capcli.errors import CapcliError, format_truncated_list
from capcli.media.archive import EmbeddedPath
from capcli.media.feature_files import FEATURE_SUFFIXES

_NO_CELLS: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class Row:
    """One row of annotations. With neither an image name nor an id, it is paired by position."""

    location: str  # file and line, for messages
    image: str | None
    id: ImageId | None = None
    captions: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    question: str = ""
    choices: tuple[str, ...] = ()
    additional_images: tuple[str, ...] = ()  # the views after the first
    fields: Fields = ()
    cells: Mapping[str, Any] = field(default=_NO_CELLS, compare=False, repr=False)  # by column

    @property
    def images(self) -> tuple[str, ...]:
        return () if self.image is None else (self.image, *self.additional_images)

    @property
    def name(self) -> ImageId:
        return join_image_names(self.images) if self.id is None else self.id

    @property
    def is_labeled(self) -> bool:
        return any(map(is_caption, self.captions))

    def resolve_paths(self, locator: ImageLocator) -> tuple[Path, ...]:
        """Return the path of each view.

        If the image is missing, fall back to a feature file named after the id, as in HistGen.
        """
        context = self.location, self.split
        if self.image and self.id is not None and not locator.has_path(self.image, *context):
            for name in (f"{self.id}{suffix}" for suffix in FEATURE_SUFFIXES):
                if locator.has_path(name, *context):
                    return (locator.find_path(name, *context),)
        return tuple(locator.find_path(name, *context) for name in self.images or [str(self.id)])


def merge_fields(rows: Sequence[Row]) -> Fields:
    """Merge the fields of the rows of one image or case, joining distinct values with ` + `."""
    if all(row.fields == rows[0].fields for row in rows):
        return rows[0].fields
    values = defaultdict(set)
    for name, value in (pair for row in rows for pair in row.fields):
        values[name].add(value)
    return tuple((name, " + ".join(sorted(distinct))) for name, distinct in values.items())


def join_image_names(images: Sequence[str]) -> str:
    """Return the default id of a case: its image names joined with `+`."""
    return "+".join(
        (name.original_name or Path(name).name) if isinstance(name, EmbeddedPath) else name
        for name in images
    )


def build_records(rows: Iterable[Row], locator: ImageLocator, source: Source) -> list[Record]:
    """Build one record per case and split, with the captions and ids of all its rows."""
    rows_by_case: dict[tuple[tuple[Path, ...], str | None], list[Row]] = {}
    for row in rows:
        rows_by_case.setdefault((row.resolve_paths(locator), row.split), []).append(row)

    # A split on one of an image's rows also applies to its rows that have no split.
    split_by_image = {image: split for image, split in rows_by_case if split}
    for image, explicit_split in split_by_image.items():
        rows_by_case[image, explicit_split] += rows_by_case.pop((image, None), [])

    use_ids = has_image_level_ids(rows_by_case)
    if not use_ids:
        source.reporter.note("The ids enumerate each image's captions, so results use file names.")
    else:
        _note_missing_ids(rows_by_case.values(), source)
    paths_by_name = defaultdict(set)  # a name may recur in each split's directory
    for (paths, _), (first_row, *_) in rows_by_case.items():
        paths_by_name[join_image_names(first_row.images)].add(paths)
    records, locations = [], []
    for (paths, split), case_rows in rows_by_case.items():
        views, group = tuple(map(View, paths)), _resolve_group(paths[0], case_rows, source)
        name = join_image_names(case_rows[0].images)  # the default id
        if len(paths) == 1 and (LABEL_STUDIO_URL.fullmatch(name) or len(paths_by_name[name]) > 1):
            name = locator.get_display_name(paths[0])
        for record_rows in _separate_unlabeled_rows(case_rows) if use_ids else [case_rows]:
            ids: list[ImageId] = [row.id for row in record_rows if row.id is not None and use_ids]
            record_id, *other_ids = dict.fromkeys(ids or [name])
            captions = tuple(text for row in record_rows for text in row.captions)
            records.append(
                Record(
                    record_id,
                    views,
                    split,
                    captions,
                    group,
                    other_ids=tuple(other_ids),
                    fields=merge_fields(record_rows),
                )
            )
            locations.append(record_rows[0].location)
    if source.content_type != "sources":
        check_missing_groups_and_splits(records, locations, source)
    return records


def _note_missing_ids(cases: Collection[Sequence[Row]], source: Source) -> None:
    """Name the cases that get their file name as an id although other cases have an id."""
    locations = [rows[0].location for rows in cases if all(row.id is None for row in rows)]
    if 0 < len(locations) < len(cases):
        source.reporter.note(
            "Using the image's name as the id where the id cell is empty or NA: "
            f"{format_truncated_list(locations, 3)}."
        )


def has_image_level_ids(rows_by_case: Mapping[tuple[Any, str | None], Sequence[Row]]) -> bool:
    """Return whether the ids identify images.

    Ids that both vary within an image and repeat between images are per-image row numbers.
    """
    images_by_id = defaultdict(set)
    for (image, split), rows in rows_by_case.items():
        for row in rows:
            if row.id is not None:
                images_by_id[row.id, split].add(image)
    varies_within_image = any(
        len({row.id for row in rows} - {None}) > 1 for rows in rows_by_case.values()
    )
    return not (varies_within_image and any(len(images) > 1 for images in images_by_id.values()))


def check_missing_groups_and_splits(
    records: Sequence[Record], locations: Sequence[str], source: Source
) -> None:
    """Raise `CapcliError` if empty group or split cells could leak data between splits.

    A merged spreadsheet cell is exported with its value in the first row only.
    """
    labeled = [
        (record, location)
        for record, location in zip(records, locations, strict=True)
        if any(map(is_caption, record.captions))
    ]
    for column in source.columns.get("group", ()):
        location = next((location for record, location in labeled if record.group is None), None)
        if location and not source.inferred_groups:
            raise CapcliError(
                f"{location}: {column} is empty, so this image could be split from its group. "
                f"Fill it in on every row{_get_ungrouping_advice(source)}."
            )
    splits = [record.split for record, _ in labeled]
    missing = [location for record, location in labeled if record.split is None]
    if not missing or "train" not in splits:
        return
    has_merged_cells = splits[0] and not any(a and a == b for a, b in pairwise(splits))
    may_be_test = not any(r.split == "test" for r in records) and len(missing) > 0.05 * len(splits)
    if len(missing) > 1 and (has_merged_cells or may_be_test):
        raise CapcliError(
            f"{missing[0]}: this and {len(missing) - 1:,} more images have no split, "
            "but others do. Give each one train, val or test, in a column named split."
        )
    source.reporter.note(
        "Assigning images with no split to the training split: "
        f"{format_truncated_list(missing, 3)}."
    )


def get_unique_id_advice(source: Source) -> str:
    advice = ", or select another column, such as the image column, with --id-column"
    return f"Make the ids unique{source.get_advice('id_column', advice)}."


def _get_ungrouping_advice(source: Source) -> str:
    return source.get_advice("group_by", ", or disable grouping with --group-by none")


def _separate_unlabeled_rows(rows: list[Row]) -> list[list[Row]]:
    """Partition the rows of one image into labeled rows and rows that need a prediction.

    An id with no caption needs a prediction, even if the image has captions under another id.
    """
    if len(rows) == 1:
        return [rows]
    labeled_ids = {row.id for row in rows if row.is_labeled}
    unlabeled = [
        row for row in rows if labeled_ids and row.id is not None and row.id not in labeled_ids
    ]
    return [[row for row in rows if row not in unlabeled], unlabeled] if unlabeled else [rows]


def _resolve_group(image: Path, rows: list[Row], source: Source) -> str | None:
    groups = {row.group: row for row in rows if row.group is not None}
    if len(groups) > 1:
        first, second, *_ = groups.values()
        raise CapcliError(
            f"{second.location}: {image.name} is in group {second.group!r} here and in "
            f"{first.group!r} at {first.location}. Give each image one group"
            f"{_get_ungrouping_advice(source)}."
        )
    return next(iter(groups), None)
