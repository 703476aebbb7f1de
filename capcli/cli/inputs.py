"""Resolves the arguments of `capcli caption`, including stdin, to cases."""

import codecs
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from capcli.annotations.input_paths import (
    create_image_cases,
    create_multi_view_cases,
    is_table,
    read_table_cases,
)
from capcli.annotations.source import Source
from capcli.config.inference import CaptionOptions, CaseTableOptions
from capcli.config.preprocessing import ReaderOptions
from capcli.dataset.records import Record, View
from capcli.errors import CapcliError, ImageError, UsageError
from capcli.limits import MAX_IMAGE_BYTES
from capcli.media.dicom import is_dicom
from capcli.media.images import check_image
from capcli.media.views import expand_cases

STDIN = Path("-")


class ResolvedInputs(NamedTuple):
    cases: list[Record]
    arguments: list[Path]  # including the paths read from stdin
    uses_case_ids: bool  # whether results are labeled by case id instead of by path
    is_single_input: bool  # whether one input was requested, so its result needs no label


@contextmanager
def resolve_inputs(options: CaptionOptions) -> Iterator[ResolvedInputs]:
    """Yield the cases of `options.sources`. An image from stdin is a temporary file until exit."""
    arguments = list(map(Path, options.sources))
    if any(map(is_table, arguments)):
        cases = _read_table_cases(arguments, options)
        _report_excluded_views(cases, options)
        yield ResolvedInputs(cases, arguments, uses_case_ids=True, is_single_input=False)
        return
    options.reject_options(CaseTableOptions.model_fields, "needs a table of cases")
    if STDIN not in arguments:
        yield _resolve_files(arguments, options, len(arguments) == 1 and not arguments[0].is_dir())
        return
    if len(arguments) > 1:
        raise UsageError("The argument - (stdin) cannot be combined with other files.")
    data = sys.stdin.buffer.read(MAX_IMAGE_BYTES + 1)
    with TemporaryDirectory() as directory:
        (stdin_path := Path(directory, "stdin")).write_bytes(data)
        if _is_image(data) or is_dicom(stdin_path):
            options.reject_options(["sidecars"], "needs files, but stdin contains an image")
            yield ResolvedInputs(
                [Record("stdin", (View(stdin_path),), None)],
                [stdin_path],
                False,
                is_single_input=True,
            )
        else:
            yield _resolve_files(_parse_path_list(data), options, is_single_input=False)


def _read_table_cases(arguments: list[Path], options: CaptionOptions) -> list[Record]:
    if options.case or not all(map(is_table, arguments)):
        raise UsageError(
            "A table defines its cases, so it cannot be combined with other files or --case."
        )
    first, *additional_paths = arguments
    reader_options = options.get_explicit_options(ReaderOptions)
    source = Source(
        path=first,
        additional_paths=tuple(additional_paths),
        reporter=options.reporter,
        **reader_options,
    )
    return read_table_cases(source, options.split)


def _resolve_files(
    arguments: list[Path], options: CaptionOptions, is_single_input: bool
) -> ResolvedInputs:
    if options.case:
        cases = create_multi_view_cases(arguments)
        _report_excluded_views(cases, options)
        return ResolvedInputs(cases, arguments, uses_case_ids=True, is_single_input=len(cases) == 1)
    return ResolvedInputs(
        create_image_cases(arguments, options.reporter), arguments, False, is_single_input
    )


def _report_excluded_views(cases: list[Record], options: CaptionOptions) -> None:
    expand_cases((case.paths for case in cases), options.reporter)


def _is_image(data: bytes) -> bool:
    with suppress(ImageError):
        check_image(data, "stdin")
        return True
    return False


def _parse_path_list(data: bytes) -> list[Path]:
    """Parse paths separated by newlines, or by NUL bytes as from `find -print0`."""
    names = re.split(b"\0" if b"\0" in data else b"\r?\n", data.removeprefix(codecs.BOM_UTF8))
    paths = [Path(os.fsdecode(name)) for name in names if name.strip()]
    if not any(map(os.path.exists, paths[:100])):
        raise CapcliError("stdin contains neither an image nor file paths, one per line.")
    return paths
