"""Expansion of a case's paths, such as a directory or a multi-frame DICOM file, to its views."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from capcli.config.recipe import InputType
from capcli.errors import ImageError, format_truncated_list
from capcli.limits import MAX_VIEWS
from capcli.media import dicom
from capcli.media.feature_files import FEATURE_SUFFIXES, is_feature_file
from capcli.media.images import IMAGE_SUFFIXES, build_frame_path, find_files, is_image_name
from capcli.media.masks import find_masks
from capcli.media.slide_formats import SLIDE_SUFFIXES, TIFF_SUFFIXES, is_slide
from capcli.progress import SILENT, Reporter

SOURCE_SUFFIXES = (*IMAGE_SUFFIXES, *dicom.DICOM_SUFFIXES, *SLIDE_SUFFIXES, *FEATURE_SUFFIXES)
_AMBIGUOUS_SUFFIXES = (".img",)  # DICOM or another format, depending on the content


def is_source_name(text: str) -> bool:
    """Return whether `text` has the suffix of an image, DICOM, slide or feature file."""
    return text.strip().lower().endswith((*SOURCE_SUFFIXES, *_AMBIGUOUS_SUFFIXES))


def is_source_file(path: Path) -> bool:
    return path.name.strip().lower().endswith(SOURCE_SUFFIXES) or dicom.is_dicom(path)


def find_sources(directory: Path) -> Iterator[Path]:
    return filter(is_source_file, find_files(directory))


def detect_input_type(path: Path) -> InputType:
    if is_feature_file(path):
        return "feature files"
    if is_image_name(path.name) and path.suffix.lower() not in TIFF_SUFFIXES:
        return "images"
    return "slides" if is_slide(path) else "images"


def list_view_paths(paths: Iterable[Path], reporter: Reporter = SILENT) -> list[Path]:
    """Return the views of one case in order.

    A path that cannot be opened is returned unchanged, so that reading it reports the error.
    """
    case = tuple(paths)
    return expand_cases([case], reporter)[case]


def expand_cases(
    cases: Iterable[tuple[Path, ...]], reporter: Reporter
) -> dict[tuple[Path, ...], list[Path]]:
    """Map the paths that name each case to its views, and note the excluded files once."""
    excluded: list[Path] = []
    views = {case: _expand_paths(case, excluded) for case in cases}
    _note_excluded(excluded, reporter)
    return views


def exclude_non_views(files: Sequence[Path], reporter: Reporter) -> list[Path]:
    """Drop and note DICOM objects with no pixels, and all but one file of each DICOM slide."""
    excluded: list[Path] = []
    views = _select_views(files, excluded)
    _note_excluded(excluded, reporter)
    return views


def _expand_paths(paths: Sequence[Path], excluded: list[Path]) -> list[Path]:
    """Expand directories and multi-frame files. Append non-view files to `excluded`."""
    views = []
    for path in _select_views(paths, excluded) if len(paths) > 1 else paths:
        if is_image_name(path.name):
            views.append(path)
        elif path.is_dir():
            views += _expand_paths(_list_directory(path, excluded), excluded) or [path]
        elif (summary := _read_dicom_summary(path)) and summary.frame_count > 1:
            frame_indices = range(min(summary.frame_count, MAX_VIEWS + 1))
            views += (
                [path] if summary.is_slide else [build_frame_path(path, i) for i in frame_indices]
            )
        else:
            views.append(path)
    return views or list(paths)


def _list_directory(directory: Path, excluded: list[Path]) -> list[Path]:
    """List a case's files in order. The data directory of a MIRAX slide represents the slide."""
    mirax_file = directory.parent / f"{directory.name}.mrxs"
    if mirax_file.is_file():
        return [mirax_file]
    files = sorted(find_sources(directory), key=_get_sort_key)
    masks = find_masks(files)
    excluded += masks
    return [path for path in files if path not in masks]


def _select_views(files: Sequence[Path], excluded: list[Path]) -> list[Path]:
    """Drop non-images, and keep one file per DICOM slide: OpenSlide finds the others from it."""
    views, seen_slides = [], set()
    for path in files:
        summary = _read_dicom_summary(path)
        if summary and summary.is_slide:
            if (path.parent, summary.series_hash) not in seen_slides:
                seen_slides.add((path.parent, summary.series_hash))
                views.append(path)
        elif summary and not summary.frame_count:
            excluded.append(path)
        else:
            views.append(path)
    return views


def _note_excluded(files: Sequence[Path], reporter: Reporter) -> None:
    if masks := [path for path in files if is_image_name(path.name)]:
        reporter.note(f"Ignoring mask files: {format_truncated_list(masks, 3)}.")
    if objects := [path for path in files if not is_image_name(path.name)]:
        reporter.note(
            f"Ignoring DICOM objects with no pixel data: {format_truncated_list(objects, 3)}."
        )


def _read_dicom_summary(path: Path) -> dicom.DicomSummary | None:
    with suppress(OSError, ImageError):
        if not is_image_name(path.name) and dicom.is_dicom(path):
            return dicom.read_summary(path)
    return None


def _get_sort_key(path: Path) -> tuple[object, ...]:
    """Sort DICOM first, by study, series and slice. Then sort by name, with 2 before 10."""
    summary = _read_dicom_summary(path)
    parts = re.split(r"([0-9]+)", str(path).casefold())
    natural_name = [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return summary is None, summary.sort_key if summary else (), natural_name
