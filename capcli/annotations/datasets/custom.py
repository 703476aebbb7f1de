"""Custom datasets: an annotation file, a Hugging Face ImageFolder, or images with sidecars."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from capcli.annotations.formats.detection import read_rows
from capcli.annotations.formats.sidecar_directory import read_sidecar_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row, build_records
from capcli.annotations.schema.groups import assign_groups
from capcli.annotations.schema.split_directories import assign_path_splits
from capcli.annotations.schema.split_names import infer_directory_split
from capcli.annotations.sidecar_conflicts import has_table_over_sidecars, reconcile_sidecars
from capcli.annotations.source import Source
from capcli.annotations.source_files import (
    TAR_SUFFIXES,
    is_metadata,
    prefix_image_paths,
    read_rows_from_files,
    select_tables,
)
from capcli.dataset.records import Record, Skipped
from capcli.errors import CapcliError, UsageError, format_truncated_list
from capcli.media.images import find_files
from capcli.media.masks import MASK_REASON, find_masks
from capcli.media.views import is_source_name
from capcli.outputs.sidecars import is_text_file


def read_custom(source: Source) -> list[Record]:
    locator = ImageLocator(source.get_image_directory())
    records = build_records(
        _assign_splits(_read_source_rows(source), locator, source), locator, source
    )
    if directories := {Path(os.path.abspath(path)) for path in source.paths if path.is_dir()}:  # noqa: PTH100
        referenced = {path for record in records for path in record.paths}
        masks = set(find_masks(locator.images))
        reported = {os.path.abspath(entry.path) for entry in source.skipped}  # noqa: PTH100
        source.skipped.extend(
            Skipped(str(path), MASK_REASON if path in masks else "no table names it")
            for path in locator.images
            if str(path) not in reported
            if path not in referenced and referenced.isdisjoint(path.parents)
            if source.images or not directories.isdisjoint(path.parents)
        )
    return records


def read_custom_rows(source: Source) -> list[Row]:
    """Read the rows for scoring, which does not require the image files."""
    rows = _read_source_rows(source)
    if source.path.is_dir():
        with suppress(CapcliError):  # a name that matches several files can still be scored
            return _assign_splits(rows, ImageLocator(source.get_image_directory()), source)
    return rows


def _assign_splits(rows: list[Row], locator: ImageLocator, source: Source) -> list[Row]:
    return rows if source.columns.get("split") else assign_path_splits(rows, locator, source)


def _read_source_rows(source: Source) -> list[Row]:
    tables, rows, all_files = [], [], []
    for path in source.paths:
        if not path.is_dir():
            tables.append(path)
            continue
        all_files += (files := list(find_files(path)))
        if sidecar_rows := _read_sidecar_rows(
            files, source.copy_with(path=path, additional_paths=())
        ):
            relative_directory = Path(os.path.relpath(path, source.directory))
            rows += (
                [prefix_image_paths(relative_directory, row) for row in sidecar_rows]
                if relative_directory.parts and not source.images
                else sidecar_rows
            )
        else:
            tables += select_tables(files, path, source) or _raise_no_annotations(path, files)
    if source.text_files and not all(path.name.lower().endswith(TAR_SUFFIXES) for path in tables):
        raise UsageError("--text-files needs a directory with a text file next to each image.")
    rows += reconcile_sidecars(
        read_rows_from_files(tables, source, read_rows), tables, all_files, source
    )
    if any(map(is_metadata, tables)):
        rows += _create_unlabeled_rows(all_files, rows, source)
    return assign_groups(rows, source)


def _read_sidecar_rows(files: list[Path], source: Source) -> list[Row]:
    """Return the rows of the sidecars among `files`, or [] if a table has priority over them."""
    if any(map(is_metadata, files)) or not any(map(is_text_file, files)):
        return []
    if has_table_over_sidecars(files, source):
        return []
    probe_source = source.copy_with(skipped=[])
    rows = read_sidecar_rows(files, probe_source)
    if not any(row.captions for row in rows):
        return []
    source.reject_column_options("a directory of text files")
    source.skipped.extend(probe_source.skipped)
    return rows


def _raise_no_annotations(directory: Path, files: list[Path]) -> NoReturn:
    unsupported_names = [path.name for path in files if not is_source_name(path.name)]
    raise CapcliError(
        f"{directory} contains no {'captions' if len(unsupported_names) < len(files) else 'images'}"
        + (
            f", and capcli does not read {format_truncated_list(unsupported_names, 3)}. "
            if unsupported_names
            else ". "
        )
        + "Put NAME.txt next to each image, or pass a table. `capcli caption` needs neither."
    )


def _create_unlabeled_rows(files: list[Path], rows: list[Row], source: Source) -> list[Row]:
    """Create unlabeled rows for the images in split directories that have no metadata file."""
    annotated_splits, unlabeled_rows = (
        {infer_directory_split(Path(str(row.image)).parent.parts) for row in rows},
        [],
    )
    masks = set(find_masks(files))
    for path in files:
        relative_path = Path(os.path.relpath(path, source.directory))
        split = infer_directory_split(relative_path.parent.parts)
        if (
            is_source_name(path.name)
            and split not in (None, *annotated_splits)
            and path not in masks
        ):
            explicit_split = split if source.columns.get("split") else None
            unlabeled_rows.append(Row(str(path), relative_path.as_posix(), split=explicit_split))
    return unlabeled_rows
