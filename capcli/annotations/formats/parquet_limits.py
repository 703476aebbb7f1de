"""The limits on a Parquet file, checked before its values are materialized."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pyarrow
from pyarrow import compute, parquet, types

from capcli.annotations.formats.parquet_schema import is_list
from capcli.annotations.source import build_size_limit_error
from capcli.limits import MAX_ANNOTATION_BYTES, MAX_ANNOTATION_VALUES, MAX_IMAGE_BYTES
from capcli.media.archive import open_parquet

_DICTIONARY_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}


def check_parquet_size(
    file: parquet.ParquetFile, path: Path, columns: Collection[str], image_columns: Collection[str]
) -> None:
    """Raise `CapcliError` if `columns` hold too many values or too much text.

    The footer gives the size of plain values. A dictionary can repeat one value in every row, so
    its decoded size is computed from the indexes and the dictionary's lengths.
    """
    value_count, dictionary_leaves = 0, set()
    text_bytes: Counter[str] = Counter()
    leaf_paths = file.reader.column_paths
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for index, leaf_path in enumerate(leaf_paths):
            chunk, leaf = group.column(index), ".".join(leaf_path)
            if leaf_path[0] not in columns:
                continue
            if chunk.total_uncompressed_size > MAX_IMAGE_BYTES * max(1, chunk.num_values):
                raise build_size_limit_error(
                    path, f"has a cell of over {MAX_IMAGE_BYTES // 2**20:,} MiB"
                )
            value_count += chunk.num_values
            if leaf_path[0] not in image_columns and leaf_path[1:][-1:] != ["bytes"]:
                text_bytes[leaf] += chunk.total_uncompressed_size
                is_string = chunk.physical_type == "BYTE_ARRAY"
                if is_string and _DICTIONARY_ENCODINGS.intersection(chunk.encodings):
                    dictionary_leaves.add(leaf)
    if value_count > MAX_ANNOTATION_VALUES:
        raise build_size_limit_error(path, f"holds more than {MAX_ANNOTATION_VALUES:,} values")
    check_text_size(path, text_bytes.total())
    if leaves := sorted(dictionary_leaves):
        byte_count = sum(size for leaf, size in text_bytes.items() if leaf not in leaves)
        encoded_file = open_parquet(path, read_dictionary=leaves, arrow_extensions_enabled=False)
        for group_index in range(file.num_row_groups):
            for leaf in leaves:
                table = encoded_file.read_row_group(group_index, [leaf], use_threads=False)
                arrays = (array for column in table.columns for array in column.chunks)
                check_text_size(path, byte_count := byte_count + sum(map(count_text_bytes, arrays)))


def check_text_size(path: Path, byte_count: int) -> None:
    """Raise `CapcliError` if `byte_count` exceeds the limit for annotations."""
    if byte_count > MAX_ANNOTATION_BYTES:
        raise build_size_limit_error(
            path, f"holds more than {MAX_ANNOTATION_BYTES // 2**20} MiB of text"
        )


def count_text_bytes(array: pyarrow.Array) -> int:
    """Return the size of `array` with its dictionaries expanded, without embedded files."""
    if isinstance(array, pyarrow.ExtensionArray):
        return count_text_bytes(array.storage)
    if types.is_struct(array.type):
        fields = zip(array.type, array.flatten(), strict=True)
        return sum(count_text_bytes(values) for field, values in fields if field.name != "bytes")
    if types.is_map(array.type):
        return count_text_bytes(array.values)
    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary.cast(pyarrow.large_binary()))
        return compute.sum(lengths.take(array.indices), min_count=0).as_py()
    return count_text_bytes(array.flatten()) if is_list(array.type) else array.nbytes
