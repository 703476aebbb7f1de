"""Inference of splits from image paths."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row
from capcli.annotations.schema.split_names import find_split_directory, infer_split
from capcli.annotations.source import Source
from capcli.errors import format_truncated_list
from capcli.media.archive import EmbeddedPath


def assign_path_splits(rows: list[Row], locator: ImageLocator, source: Source) -> list[Row]:
    """Assign splits from directory or file names to rows that have no split column."""
    if any(row.split or isinstance(row.image, EmbeddedPath) for row in rows):
        return rows
    paths = [row.resolve_paths(locator)[0] for row in rows]
    directories = {path.parent for path in paths}
    external_directories = [
        directory for directory in directories if not directory.is_relative_to(locator.root)
    ]
    root = (
        Path(os.path.commonpath(directories))
        if _needs_common_root(external_directories, directories)
        else locator.root
    )
    relative_parts = {
        directory: directory.relative_to(root).parts if directory.is_relative_to(root) else ()
        for directory in directories
    }
    markers = [find_split_directory(relative_parts[path.parent]) for path in paths]
    if not any(markers):
        markers = [path.stem if infer_split(path.stem) else None for path in paths]
        if (
            not all(markers) or len({infer_split(marker) for marker in markers}) < 2
        ):  # such as train_station.jpg
            return rows
    splits = list(map(infer_split, markers))
    # A table of only a training directory, as challenges distribute, still needs a test split.
    if set(splits) == {"train"} and not source.path.is_dir():
        return rows
    markers_by_split: dict[str, dict[str | None, None]] = defaultdict(dict)
    for split, marker in zip(splits, markers, strict=True):
        if split:
            markers_by_split[split][marker] = None
    summary = "; ".join(
        f"{format_truncated_list(names, 3)} as {split}" for split, names in markers_by_split.items()
    )
    source.reporter.note(
        f"Inferring splits from image paths: {summary}. A split column overrides this."
    )
    return [replace(row, split=split) for row, split in zip(rows, splits, strict=True)]


def _needs_common_root(external_directories: list[Path], directories: set[Path]) -> bool:
    return bool(external_directories) and len({directory.anchor for directory in directories}) == 1
