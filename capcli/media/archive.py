"""Reading of images embedded in Parquet and tar files, without extraction.

Each image has a virtual path below its container: `shard.tar/#1536.20480/cat.jpg`. The numbers
encode its position, so a member name from an archive is never used to access the file system.
"""

import gzip
import os
import re
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from capcli.dataset.records import ImageBytes
from capcli.errors import ImageError, summarize_error
from capcli.limits import MAX_IMAGE_BYTES

PARQUET_MAGIC, GZIP_MAGIC = b"PAR1", b"\x1f\x8b"

_POSITION_COMPONENT = re.compile(r"#\d+\.\d+(\.\d+)?")
_BLOCK_BYTES = 2**20
_MAX_CACHE_BYTES = 2**27  # per open container
_MAX_BATCH_BYTES = 2**29


class EmbeddedPath(str):
    """The virtual path of an embedded image, as a table cell."""

    original_name: str = ""  # the name in the container, including any directories


class ImageCell(list[str]):
    """The image paths in one cell of a column that the container's schema declares as images."""


def build_embedded_path(container: Path, position: tuple[int, ...], name: str) -> EmbeddedPath:
    """Return the virtual path of the image `name` in `container`.

    `position` is (offset, size) for a tar member, or (column, row, item index) for a Parquet cell.
    """
    file_name = re.split(r"[/\\]", name)[-1].replace("\0", "").strip(". ") or "image"
    directory = f"{os.path.abspath(container)}/#{'.'.join(map(str, position))}"  # noqa: PTH100
    path = EmbeddedPath(f"{directory}/{file_name}")
    path.original_name = name
    return path


def find_container(path: Path) -> Path | None:
    """Return the Parquet or tar file that contains `path`, or None for an ordinary path."""
    if (
        "#" in str(path)
        and _POSITION_COMPONENT.fullmatch(path.parent.name)
        and not path.parents[1].is_dir()
    ):
        return path.parents[1]
    return None


def read_embedded_image(container: Path, path: Path) -> bytes:
    position = [int(number) for number in path.parent.name[1:].split(".")]
    status = container.stat()
    version = status.st_size, status.st_mtime_ns
    try:
        if len(position) == 2:
            return _read_tar_member(container, version, *position)
        column, row, item = position
        return _open_column_stream(container, version, column)[row][item]
    except MemoryError:
        raise
    except Exception as error:  # each library raises different exception types
        raise ImageError(
            path, f"its container is damaged or changed: {summarize_error(error)[:-1]}"
        ) from error


def open_parquet(path: Path, **options: Any) -> Any:
    """Open with a buffer, so that a row group of any size streams, and verify page checksums."""
    from pyarrow import parquet

    return parquet.ParquetFile(
        path, buffer_size=_BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True, **options
    )


def iterate_parquet_batches(file: Any, columns: list[str], first_group: int = 0) -> Iterator[Any]:
    """Yield batches that fit in memory even if a dictionary repeats a huge value in every row."""
    leaf_indexes = [i for i, leaf in enumerate(file.reader.column_paths) if leaf[0] in columns]
    for group_index in range(first_group, file.num_row_groups):
        group = file.metadata.row_group(group_index)
        chunks = map(group.column, leaf_indexes)
        max_row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
        batch_size = max(1, min(4096, _MAX_BATCH_BYTES // max(1, max_row_bytes)))
        yield from file.iter_batches(batch_size, [group_index], columns, use_threads=False)


def extract_images(cell: Any) -> list[ImageBytes]:
    """Return the images of a cell: bytes, a `{bytes, path}` struct, or values that nest those."""
    if isinstance(cell, list):
        return [image for item in cell for image in extract_images(item)]
    if not isinstance(cell, dict):
        return [ImageBytes(cell or b"", "")]
    if "bytes" in cell:
        return [ImageBytes(cell["bytes"] or b"", str(cell.get("path") or ""))]
    structs: list[dict[str, Any]] = []
    replace_nested_images(cell, structs.append)
    return extract_images(structs)


def replace_nested_images(value: Any, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """Return `value` with each `{bytes, path}` struct passed through `replace`, in order."""
    if isinstance(value, list):
        return [replace_nested_images(item, replace) for item in value]
    if not isinstance(value, dict):
        return value
    if "bytes" in value:
        return replace(value)
    return {name: replace_nested_images(item, replace) for name, item in value.items()}


class _CachedStream:
    """Random access to a forward-only stream, cached for threads that read nearly in order."""

    def __init__(
        self, open_segment: Callable[[int], Iterator[list[bytes]]], segment_starts: list[int]
    ) -> None:
        """`open_segment(i)` must yield the items from position `segment_starts[i]` onward."""
        self._open_segment, self._segment_starts, self._lock = (
            open_segment,
            segment_starts,
            threading.Lock(),
        )
        self._items: Iterator[tuple[int, list[bytes]]] = iter(())
        self._next_position = -1
        self._cache: OrderedDict[int, list[bytes]] = OrderedDict()
        self._cache_bytes = 0

    def __getitem__(self, position: int) -> list[bytes]:
        with self._lock:
            if position not in self._cache:
                segment = bisect_right(self._segment_starts, position) - 1
                if not self._segment_starts[max(0, segment - 1)] <= self._next_position <= position:
                    self._items = enumerate(
                        self._open_segment(segment), self._segment_starts[segment]
                    )
                self._next_position = -1  # forces a restart if iteration raises an exception
                for item_position, item in self._items:
                    self._cache_item(item_position, item)
                    if item_position == position:
                        self._next_position = position + 1
                        break
            return self._cache[position]

    def _cache_item(self, position: int, item: list[bytes]) -> None:
        if position not in self._cache:
            while self._cache_bytes > _MAX_CACHE_BYTES:
                self._cache_bytes -= sum(map(len, self._cache.popitem(last=False)[1]))
            self._cache[position] = item
            self._cache_bytes += sum(map(len, item))


def _read_tar_member(path: Path, version: object, offset: int, size: int) -> bytes:
    if size > MAX_IMAGE_BYTES:
        raise ValueError("the image is too large")
    with path.open("rb") as file:
        if file.read(2) != GZIP_MAGIC:
            file.seek(offset)
            return file.read(size)
    first_block, start = divmod(offset, _BLOCK_BYTES)
    stream, last_block = _open_gzip_stream(path, version), (offset + size - 1) // _BLOCK_BYTES
    return b"".join(stream[i][0] for i in range(first_block, last_block + 1))[start:][:size]


@lru_cache(maxsize=2)
def _open_gzip_stream(path: Path, version: object) -> _CachedStream:
    def iterate_blocks(_: int) -> Iterator[list[bytes]]:
        with gzip.open(path) as file:
            yield from ([block] for block in iter(partial(file.read, _BLOCK_BYTES), b""))

    return _CachedStream(iterate_blocks, [0])


@lru_cache(maxsize=4)
def _open_column_stream(path: Path, version: object, column: int) -> _CachedStream:
    file = open_parquet(path)
    row_counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]

    def iterate_rows(first_group: int) -> Iterator[list[bytes]]:
        for batch in iterate_parquet_batches(file, [file.schema_arrow.names[column]], first_group):
            for cell in batch[0].to_pylist():
                yield [image.data for image in extract_images(cell)]

    return _CachedStream(iterate_rows, list(accumulate(row_counts[:-1], initial=0)))
