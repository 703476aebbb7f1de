"""Selection and reading of a source's annotation files. A file name can determine the split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from capcli.annotations.rows import Row
from capcli.annotations.schema.split_names import infer_directory_split, infer_split
from capcli.annotations.source import Source
from capcli.dataset.records import Skipped
from capcli.errors import CapcliError, format_truncated_list
from capcli.media.archive import EmbeddedPath
from capcli.outputs.overwrite_guard import is_written_by_capcli

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".xlsx",
    ".xlsm",
    ".xlsb",
    ".xls",
    ".ods",
)

_SHARD_NUMBER_PATTERN = re.compile(r"\d+|(?<=-)[0-9a-f]{16}")  # Hugging Face adds a hash


def is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata" and path.suffix.lower() in TABLE_SUFFIXES


def select_tables(files: Sequence[Path], directory: Path, source: Source) -> list[Path]:
    """Select the annotation files of `directory`: its shards, one file per split, or one table.

    Other tables are recorded in `source.skipped`. An ambiguous selection raises `CapcliError`.
    """
    files = [path for path in files if not path.name.startswith("~$")]  # Excel lock files
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES]
    tables = [path for path in tables if not is_written_by_capcli(path)] or tables
    split_lists = [
        path for path in files if path.suffix.lower() == ".txt" and infer_split(path.stem)
    ]
    shards = [path for path in files if path.name.lower().endswith(TAR_SUFFIXES)]
    selected = (
        [path for path in tables if is_metadata(path)]
        or shards
        or [path for path in tables if path.suffix.lower() == ".parquet"]
        or [path for path in tables if _infer_file_split(path, directory)]
        or tables
        or split_lists
    )
    name_patterns: dict[object, set[str]] = defaultdict(set)
    for path in selected:
        partition = path.parent if is_metadata(path) else _infer_file_split(path, directory)
        name_patterns[partition].add(
            _SHARD_NUMBER_PATTERN.sub("", str(path.relative_to(directory)))
        )
    if any(len(patterns) > 1 for patterns in name_patterns.values()):
        raise CapcliError(
            f"{directory} contains {format_truncated_list(selected)}. Specify the files to read."
        )
    if not shards:  # the tables next to shards are img2dataset's logs
        unused_tables = set(tables) - set(selected)
        source.skipped.extend(
            Skipped(str(path), "other tables were read") for path in sorted(unused_tables)
        )
    return selected


def read_rows_from_files(
    paths: Sequence[Path], source: Source, read_file: Callable[[Path, Source], list[Row]]
) -> list[Row]:
    """Read the rows of all `paths`, with image names relative to `source.directory`."""
    paths = list({path.resolve(): path for path in paths}.values())
    splits = [_infer_file_split(path, source.directory) for path in paths]
    # The Hugging Face Hub names the only split of a dataset `train`.
    if len(set(splits)) == 1 or all(map(is_metadata, paths)):
        splits = [None] * len(paths)
    rows, files_by_split = [], defaultdict(list)
    for path, split in zip(paths, splits, strict=True):
        table_directory = Path(os.path.relpath(path.parent, source.directory))
        file_rows = read_file(path, source)
        if split and not all(row.split for row in file_rows):
            file_rows = [replace(row, split=row.split or split) for row in file_rows]
            files_by_split[split].append(str(table_directory / path.name))
        rows += (
            _resolve_image_paths(table_directory, file_rows, path, source)
            if table_directory.parts
            else file_rows
        )
    if files_by_split:
        summary = "; ".join(
            f"{format_truncated_list(files, 2)} as {split}"
            for split, files in files_by_split.items()
        )
        source.reporter.note(f"Inferring splits from file names: {summary}.")
    return rows


def prefix_image_paths(directory: Path, row: Row) -> Row:
    first, *others = (
        name if isinstance(name, EmbeddedPath) else (directory / name).as_posix()
        for name in row.images or [str(row.id)]
    )
    return replace(row, image=first, additional_images=tuple(others))


def _resolve_image_paths(
    table_directory: Path, rows: list[Row], path: Path, source: Source
) -> list[Row]:
    """Resolve image names against `table_directory`, or its nearest parent that contains them."""
    names = [row.image or str(row.id) for row in rows[:20]]
    for directory in (table_directory, *table_directory.parents):
        if any(os.path.exists(source.get_image_directory() / directory / name) for name in names):  # noqa: PTH110
            return [prefix_image_paths(directory, row) for row in rows] if directory.parts else rows
    return [prefix_image_paths(table_directory, row) for row in rows] if is_metadata(path) else rows


def _infer_file_split(path: Path, directory: Path) -> str | None:
    return infer_split(path.stem) or infer_directory_split(
        Path(os.path.relpath(path.parent, directory)).parts
    )
