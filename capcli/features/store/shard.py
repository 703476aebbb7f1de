"""A shard: one immutable HDF5 file of feature grids or bags."""

import io
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np

from capcli.config.recipe import Recipe
from capcli.errors import DamagedFileError
from capcli.media.bags import Features
from capcli.workspace.files import check_format_version, write_atomically

FORMAT_VERSION = 2

_NO_TILES = np.zeros((0, 3), np.float32)


@dataclass(frozen=True, eq=False)
class _RaggedArray:
    """The byte position of a contiguous array in a file, and the row offset of each entry."""

    path: Path
    position: int
    dtype: str
    width: int
    offsets: list[int]  # length is the entry count + 1

    @classmethod
    def from_hdf5(cls, path: Path, array: h5py.Dataset, offsets: np.ndarray) -> _RaggedArray:
        return cls(path, array.id.get_offset(), array.dtype.str, array.shape[-1], offsets.tolist())

    def __getitem__(self, entry_index: int) -> np.ndarray:
        return _memory_map_array(self)[self.offsets[entry_index] : self.offsets[entry_index + 1]]

    def count_bytes(self, entry_index: int) -> int:
        row_count = self.offsets[entry_index + 1] - self.offsets[entry_index]
        return row_count * self.width * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, eq=False)
class Shard:
    """The index of one shard file. It holds no file handle, so it can be pickled."""

    path: Path
    recipe: Recipe
    keys: list[str]
    checksums: np.ndarray
    rows: _RaggedArray
    tiles: _RaggedArray | None  # tile coordinates; None for grids

    @classmethod
    def open(cls, path: Path) -> Shard:
        try:
            # Shards are immutable, and some network file systems do not support locks.
            with h5py.File(path, "r", locking=False) as file:
                check_format_version(path, int(file.attrs["format_version"]), FORMAT_VERSION)
                recipe = Recipe.model_validate_json(bytes(file.attrs["recipe"]))
                keys = [key.decode("latin-1") for key in file["keys"][:]]
                tiles, offsets = None, np.arange(len(keys) + 1) * recipe.shape[0]
                if recipe.is_bag:
                    offsets = file["offsets"][:]
                    tiles = _RaggedArray.from_hdf5(path, file["tiles"], file["tile_offsets"][:])
                rows = _RaggedArray.from_hdf5(path, file["features"], offsets)
                shard = cls(path, recipe, keys, file["checksums"][:], rows, tiles)
        except FileNotFoundError, PermissionError:
            raise
        except (OSError, KeyError, ValueError, RuntimeError) as error:
            raise create_damaged_shard_error(path, "it cannot be opened") from error
        if recipe.name != path.parent.name:
            raise create_damaged_shard_error(
                path, f"its recipe {recipe.name} does not match its directory"
            )
        return shard

    @classmethod
    def write(cls, directory: Path, recipe: Recipe, entries: Mapping[str, Features]) -> Shard:
        rows = [np.ascontiguousarray(entry.rows, "<f2") for entry in entries.values()]
        tiles = [_NO_TILES if entry.tiles is None else entry.tiles for entry in entries.values()]
        # Built in memory, because HDF5 does not recover from a full disk.
        buffer = io.BytesIO()
        with h5py.File(buffer, "w", libver=("v108", "v108")) as file:  # metadata with checksums
            file.attrs["format_version"] = FORMAT_VERSION
            file.attrs["recipe"] = np.bytes_(recipe.model_dump_json().encode())
            if recipe.is_bag:
                file["features"], file["offsets"] = _concatenate_with_offsets(rows)
                file["tiles"], file["tile_offsets"] = _concatenate_with_offsets(tiles)
            else:
                file["features"] = np.stack(rows)
            file["keys"] = np.array(list(entries), "S64")
            file["checksums"] = np.array(
                list(map(_compute_checksum, entries, rows, tiles, strict=True)), "<u4"
            )
        path = directory / f"{uuid.uuid4().hex}.h5"
        write_atomically(path, buffer.getbuffer())
        return cls.open(path)

    def read(self, row: int) -> Features:
        if self.tiles and self.tiles.count_bytes(row):
            return Features(self.rows[row], self.tiles[row])
        return Features(self.rows[row])

    def count_bytes(self, rows: Iterable[int]) -> int:
        return sum(
            array.count_bytes(row) for row in rows for array in (self.rows, self.tiles) if array
        )

    def is_intact(self, row: int) -> bool:
        try:
            return _compute_checksum(self.keys[row], *self.read(row)) == self.checksums[row]
        except ValueError, OverflowError:  # corrupt offsets point past the end of the file
            return False

    def verify_row(self, row: int) -> None:
        if not self.is_intact(row):
            raise create_damaged_shard_error(self.path, "a checksum does not match")

    def retain_rows(self, rows: Sequence[int]) -> None:
        """Replace this shard with one that contains only `rows`, or delete it if there are none."""
        if rows:
            entries = {self.keys[row]: self.read(row) for row in rows}
            Shard.write(self.path.parent, self.recipe, entries)
        _memory_map_array.cache_clear()
        self.path.unlink(missing_ok=True)


@lru_cache(maxsize=128)  # each memory map holds a file descriptor
def _memory_map_array(array: _RaggedArray) -> np.ndarray:
    shape = array.offsets[-1], array.width
    return np.asarray(np.memmap(array.path, array.dtype, "r", array.position, shape))


def _concatenate_with_offsets(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(parts), np.cumsum([0, *map(len, parts)])


def _compute_checksum(key: str, rows: np.ndarray, tiles: np.ndarray | None) -> int:
    checksum = zlib.crc32(rows.data, zlib.crc32(key.encode()))
    return checksum if tiles is None else zlib.crc32(tiles.tobytes(), checksum)


def create_damaged_shard_error(path: Path, reason: str) -> DamagedFileError:
    return DamagedFileError(
        f"The feature shard {path} is damaged: {reason}. "
        "Run `capcli preprocess` again to repair it."
    )
