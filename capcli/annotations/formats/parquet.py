"""Parquet, as the Hugging Face hub, pandas and img2dataset write it."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet, types

from capcli.annotations.formats import parquet_schema
from capcli.annotations.formats.parquet_limits import (
    check_parquet_size,
    check_text_size,
    count_text_bytes,
)
from capcli.annotations.schema import roles
from capcli.annotations.schema.entries import Entries
from capcli.annotations.source import Source
from capcli.dataset.records import ImageBytes, Skipped
from capcli.errors import CapcliError, ImageError, format_truncated_list, summarize_error
from capcli.media.archive import (
    ImageCell,
    build_embedded_path,
    extract_images,
    iterate_parquet_batches,
    open_parquet,
    replace_nested_images,
)
from capcli.media.images import check_image, is_image_name

_MAX_DIGEST_BYTES = 64
_FOOTER_SIGNATURE_BYTES = 28


class _Content(Enum):
    VALUES = auto()
    IMAGES = auto()
    NESTED_IMAGES = auto()  # values with images inside, such as chat messages
    BINARY = auto()  # the schema does not say what the bytes are
    IGNORED = auto()  # tensors, recordings and other blobs, which are never an id or a text


@dataclass
class _Column:
    index: int
    content: _Content
    decoder: parquet_schema.Decoder | None


def read_parquet_entries(path: Path, source: Source) -> Entries:
    """Return the rows of a Parquet file. An embedded image becomes its embedded path."""
    try:
        file = open_parquet(path)
        _check_not_encrypted(file, path)
        columns = _classify_columns(file, path, source)
        values = _read_columns(file, path, columns, source) | _read_pandas_index(file)
        rows = zip(*values.values(), strict=True)
        entries = [
            (f"{path}, row {row_number}", dict(zip(values, row, strict=True)))
            for row_number, row in enumerate(rows, 1)
        ]
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise CapcliError(f"{path} cannot be read as Parquet: {summarize_error(error)}") from error
    image_columns = [name for name in columns if columns[name].content is _Content.IMAGES]
    if not image_columns:
        return entries
    entries_with_images = []
    for location, cells in entries:  # img2dataset keeps the rows of failed downloads
        if any(map(cells.get, image_columns)):
            entries_with_images.append((location, cells))
        else:
            source.skipped.append(Skipped(location, "holds no image"))
    return entries_with_images


def _check_not_encrypted(file: parquet.ParquetFile, path: Path) -> None:
    """Raise `CapcliError` if the file has encrypted columns.

    pyarrow aborts the process on access to the metadata of an encrypted column. Such a file has a
    signature between its plaintext footer and the footer's length.
    """
    with path.open("rb") as stream:
        stream.seek(-8, os.SEEK_END)
        footer_bytes = int.from_bytes(stream.read(4), "little")
    if footer_bytes - file.metadata.serialized_size == _FOOTER_SIGNATURE_BYTES:
        raise CapcliError(f"{path} has encrypted columns. Save it again without encryption.")


def _classify_columns(file: parquet.ParquetFile, path: Path, source: Source) -> dict[str, _Column]:
    """Decide what each column holds, and check the limits on those that will be read."""
    schema = file.schema_arrow
    if duplicates := [name for name, total in Counter(schema.names).items() if total > 1]:
        raise CapcliError(
            f"{path} has several columns named {format_truncated_list(duplicates)}. Rename them."
        )
    features = parquet_schema.read_features(schema)
    columns = {
        field.name: _Column(
            index,
            _classify_field(field, features.get(field.name), source),
            parquet_schema.build_decoder(field.type, features.get(field.name)),
        )
        for index, field in enumerate(schema)
    }

    def select_names(*contents: _Content) -> list[str]:
        return [name for name, column in columns.items() if column.content in contents]

    binary_columns, image_columns = select_names(_Content.BINARY), select_names(_Content.IMAGES)
    read_columns = set(columns).difference(select_names(_Content.IGNORED))
    check_parquet_size(file, path, read_columns, [*image_columns, *binary_columns])
    for name in binary_columns:
        columns[name].content = _classify_binary_column(file, name, source)
    return columns


def _classify_field(field: pyarrow.Field, feature: Any, source: Source) -> _Content:
    item_type, item_feature = parquet_schema.get_item_type(field.type, feature)
    file_features = set(parquet_schema.iterate_file_features(field.type, feature))
    if file_features:
        if file_features != {"Image"}:
            return _Content.IGNORED
        is_flat = parquet_schema.is_file_struct(item_type)
        return _Content.IMAGES if is_flat else _Content.NESTED_IMAGES
    if parquet_schema.is_binary(item_type):
        return _Content.BINARY
    is_tensor = (
        parquet_schema.is_list(field.type)
        and (types.is_floating(item_type) or types.is_integer(item_type))
        and parquet_schema.get_feature_name(item_feature) != "ClassLabel"
        and not any(_has_role(field.name, role, source) for role in (source.text_role, "choice"))
    )
    return _Content.IGNORED if is_tensor else _Content.VALUES


def _classify_binary_column(file: parquet.ParquetFile, name: str, source: Source) -> _Content:
    """Classify a column with no logical type by scanning rows until one decodes as an image."""
    if is_image_name(f".{name}"):  # img2dataset names the column after the format
        return _Content.IMAGES
    is_text, is_digest = True, True
    for batch in iterate_parquet_batches(file, [name]):
        for image in extract_images(batch[name].to_pylist()):
            is_digest &= len(image.data) <= _MAX_DIGEST_BYTES
            if parquet_schema.decode_text(image.data) is None:
                if _has_role(name, source.text_role, source):
                    raise ValueError(f"the binary column {name} is not UTF-8 text")
                is_text = False
                if _has_role(name, "image", source) or (
                    len(image.data) > _MAX_DIGEST_BYTES and _is_image(image)
                ):
                    return _Content.IMAGES
    return _Content.VALUES if is_text or is_digest else _Content.IGNORED


def _is_image(image: ImageBytes) -> bool:
    try:
        check_image(image.data, image.name)
    except ImageError:
        return False
    return True


def _has_role(name: str, role: str, source: Source) -> bool:
    if role not in source.roles:
        return False
    if requested_name := source.get_explicit_column(role):
        return bool(roles.match_explicit_name([name], requested_name, role))
    return bool(roles.match_known_names([name], role, source.has_questions)[1])


def _read_columns(
    file: parquet.ParquetFile, path: Path, columns: dict[str, _Column], source: Source
) -> dict[str, list[Any]]:
    """Return the cells of each column. Those of an ignored column are None."""
    values: dict[str, list[Any]] = {
        name: [] for name, column in columns.items() if column.content is not _Content.IGNORED
    }
    row_count = byte_count = 0
    for batch in iterate_parquet_batches(file, list(values)):
        for name in list(values):
            column = columns[name]
            if column.content is not _Content.IMAGES:  # delta encoding also hides the decoded size
                check_text_size(path, byte_count := byte_count + count_text_bytes(batch[name]))
            try:
                cells = batch[name].to_pylist()
            except (OverflowError, ValueError) as error:  # such as a date after the year 9999
                source.reporter.note(
                    f"{path}: the column {name} was not read: {summarize_error(error)}"
                )
                del values[name]
                continue
            for row, cell in enumerate(cells, row_count) if _needs_decoding(column) else ():
                try:
                    cells[row - row_count] = _decode_cell(cell, path, column, row, source)
                except ValueError as error:
                    raise CapcliError(
                        f"{path}, row {row + 1}, column {name}: invalid value: "
                        f"{summarize_error(error)}"
                    ) from error
            values[name] += cells
        row_count += batch.num_rows
    return {name: values[name] if name in values else [None] * row_count for name in columns}


def _needs_decoding(column: _Column) -> bool:
    return column.content is not _Content.VALUES or column.decoder is not None


def _decode_cell(cell: Any, path: Path, column: _Column, row: int, source: Source) -> Any:
    if column.content is not _Content.VALUES:
        image_paths = (
            _locate_image(image, path, (column.index, row, item), source)
            for item, image in enumerate(extract_images(cell))
            if image.data or image.name
        )
        if column.content is _Content.IMAGES:
            return ImageCell(image_paths)
        cell = replace_nested_images(
            cell,
            lambda struct: next(image_paths) if struct["bytes"] or struct.get("path") else None,
        )
    return cell if cell is None or column.decoder is None else column.decoder(cell)


def _locate_image(
    image: ImageBytes, path: Path, position: tuple[int, int, int], source: Source
) -> str:
    """Return the image's path. Duplicates, as with one row per caption, share the first path."""
    if not image.data:
        return image.name
    image_path = build_embedded_path(path, position, image.name or f"{path.stem}-{position[1] + 1}")
    return source.embedded.setdefault((image.name, hashlib.sha256(image.data).digest()), image_path)


def _read_pandas_index(file: parquet.ParquetFile) -> dict[str, list[Any]]:
    """Read the named range indexes, which pandas stores in the metadata and not as columns."""
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index.get("name") not in (None, *file.schema_arrow.names)
    }
    return {name: list(ids) for name, ids in ranges.items() if len(ids) == file.metadata.num_rows}
