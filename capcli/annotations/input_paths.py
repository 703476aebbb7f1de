"""Conversion of file, directory and table arguments to cases with ids."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from capcli.annotations.datasets.custom import read_custom
from capcli.annotations.source import Source
from capcli.annotations.source_files import TABLE_SUFFIXES, TAR_SUFFIXES
from capcli.config.recipe import InputType
from capcli.dataset.records import Record, View
from capcli.errors import CapcliError, UsageError, format_truncated_list
from capcli.media.images import find_files
from capcli.media.masks import exclude_masks
from capcli.media.views import detect_input_type, exclude_non_views, is_source_file
from capcli.outputs.overwrite_guard import is_written_by_capcli
from capcli.progress import Reporter


def is_table(path: Path) -> bool:
    return (
        path.name.lower().endswith((*TABLE_SUFFIXES, *TAR_SUFFIXES, ".txt", ".token"))
        and not path.is_dir()
    )


def read_table_cases(source: Source, split: str | None) -> list[Record]:
    """Read the cases of a table, only those of `split` if it is set.

    The table's texts are used only to decide which rows belong to one case.
    """
    records = read_custom(source.copy_with(content_type="sources"))
    if source.skipped:
        source.reporter.note(
            f"Skipped: {format_truncated_list([entry.path for entry in source.skipped], 3)}."
        )
    if split and not (records := [record for record in records if record.split == split]):
        raise CapcliError(f"{source.path} has no rows in a split named {split}.")
    return records


def create_image_cases(arguments: Sequence[Path], reporter: Reporter) -> list[Record]:
    """Return a case for each file argument, and for each image below a directory argument.

    An id is the file's path relative to the deepest directory that contains every argument, so it
    does not depend on which other files are in those directories.
    """
    paths: list[Path] = []
    directories, file_arguments = [], []
    for argument in arguments:
        if argument.is_dir():
            directories.append(argument)
            paths += _list_images(argument, reporter) or [argument]  # reported as one failure
        else:
            file_arguments.append(argument)
            paths.append(argument)
    if paths == directories:
        raise CapcliError(f"{format_truncated_list(directories)} contains no images.")
    paths = list(dict.fromkeys(paths))
    if paths != file_arguments[:1]:  # a single file argument is never a mask
        paths = exclude_masks(paths, reporter)
    if not paths:
        raise CapcliError(f"{format_truncated_list(arguments)} contains only mask files.")
    return _create_cases(paths, [*directories, *(path.parent for path in file_arguments)])


def filter_by_input_type(
    cases: list[Record], input_type: InputType, arguments: Sequence[Path], reporter: Reporter
) -> list[Record]:
    """Keep the cases that have `input_type` or are listed explicitly in `arguments`.

    A directory may contain slides with their thumbnails, or images with their cached features.
    """
    explicit_paths = set(arguments)
    excluded_paths = {
        case.image: None
        for case in cases
        if case.image not in explicit_paths and detect_input_type(case.image) != input_type
    }
    if len(excluded_paths) == len(cases):
        raise CapcliError(
            f"{format_truncated_list(arguments)}: found no {input_type}, which this model requires."
        )
    if excluded_paths:
        names = format_truncated_list([path.name for path in excluded_paths], 3)
        reporter.note(f"This model reads {input_type}. Skipping {names}.")
    return [case for case in cases if case.image not in excluded_paths]


def create_multi_view_cases(arguments: Sequence[Path]) -> list[Record]:
    """Return one case of all the files, or one case per directory."""
    if not any(path.is_dir() for path in arguments):
        name = "+".join(path.name for path in arguments)
        return [Record(name, tuple(map(View, arguments)), None)]
    if any(path.is_file() for path in arguments):
        raise UsageError(
            "--case takes the files of one case, or one directory per case, but not both."
        )
    return _create_cases(list(dict.fromkeys(arguments)), [path / ".." for path in arguments])


def _create_cases(paths: Sequence[Path], directories: Sequence[Path]) -> list[Record]:
    """Give each path an id relative to the common ancestor of `directories`."""
    root = ""
    with suppress(ValueError):  # Windows drives have no common ancestor
        root = os.path.commonpath(list(map(os.path.abspath, set(directories))))
    cases: dict[str, Record] = {}
    for path in paths:
        relative = os.path.abspath(path).removeprefix(root).lstrip(os.sep)  # noqa: PTH100
        case_id = relative.replace(os.sep, "/")
        cases.setdefault(case_id, Record(case_id, (View(path),), None))
    return list(cases.values())


def _list_images(directory: Path, reporter: Reporter) -> list[Path]:
    """List the images below `directory`, without the attention plots of an earlier command."""
    images, other_names = [], []
    for path in find_files(directory):
        if is_source_file(path):
            if not (".attention" in path.name and is_written_by_capcli(path)):
                images.append(path)
        else:
            other_names.append(path.name)
    if other_names:
        names = format_truncated_list(other_names, 3)
        reporter.note(f"Skipping files with no image extension: {names}.")
    return exclude_non_views(images, reporter)
