"""Reading of precomputed feature files, as saved by CLAM, TRIDENT and custom scripts."""

import hashlib
import math
import pickle
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from capcli.errors import ImageError, format_truncated_list, summarize_error
from capcli.limits import MAX_BAG_VALUES
from capcli.media.bags import Features
from capcli.media.file_checks import check_is_file

_FEATURE_NAMES = ("features", "feats", "feat", "feature", "embeddings", "embedding")
_COORDINATE_NAMES = ("coords", "coordinates")
_TOO_LARGE_REASON = f"more than {MAX_BAG_VALUES:,} values; save fewer tiles"

_TORCH_ALLOWLIST_LOCK = threading.Lock()  # `safe_globals` edits a process-wide set

Arrays = Mapping[str, Any]  # by name; each has a `shape`, and is read by conversion to NumPy


@dataclass(frozen=True)
class _LazyArray:
    """An array whose shape is known from metadata, and whose values `load` reads."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.load()


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def read_features(path: Path) -> Features:
    """Read rows (N, D) within the float16 range, and their coordinates if the file has any.

    Raises:
        ImageError: The file is unreadable or too large, or has invalid shapes or values.
    """
    if not is_feature_file(path):
        raise ImageError(path, "not a feature file, which this model reads instead of images")
    try:
        check_is_file(path)
        _check_size(path, path.stat().st_size)
        with _OPENERS[path.suffix.lower()](path) as arrays:
            rows, coordinates = (
                _read_feature_rows(arrays, path),
                _find_array(arrays, _COORDINATE_NAMES),
            )
            return Features.from_tiles(rows, _read_coordinates(coordinates, len(rows), path))
    except ImageError, MemoryError:
        raise
    except Exception as error:  # each library raises different exception types
        raise ImageError(
            path, f"cannot be read as features: {summarize_error(error)[:-1]}"
        ) from error


def compute_features_key(bag: Features) -> str:
    """Hash the values, so that the key is equal in all file formats that preserve the dtype."""
    digest = hashlib.sha256(f"{bag.rows.dtype} {bag.rows.shape}".encode())
    digest.update(bag.rows.data)
    if bag.tiles is not None:
        digest.update(bag.tiles.data)
    return digest.hexdigest()


def _read_feature_rows(arrays: Arrays, path: Path) -> np.ndarray:
    array = _find_array(arrays, _FEATURE_NAMES)
    candidate_names = [name for name in arrays if name.lower() not in _COORDINATE_NAMES]
    if array is None and not candidate_names:
        raise ImageError(
            path, "contains no features; a file with only coordinates is from the patching step"
        )
    if array is None and len(candidate_names) > 1:
        raise ImageError(
            path, f"contains {format_truncated_list(candidate_names)}; name one of them `features`"
        )
    array = arrays[candidate_names[0]] if array is None else array
    shape = tuple(array.shape)
    if not shape or sum(size != 1 for size in shape[:-1]) > 1:
        raise ImageError(path, f"has shape {shape}; expected (N, D) or (D,)")
    if not 0 < math.prod(shape) <= MAX_BAG_VALUES:
        raise ImageError(path, _TOO_LARGE_REASON if math.prod(shape) else "an empty bag")
    rows = np.ascontiguousarray(array).reshape(-1, shape[-1])
    if rows.dtype.kind not in "fiub":
        raise ImageError(path, f"has dtype {rows.dtype}; expected real numbers")
    max_magnitude = np.abs([float(rows.min()), float(rows.max())]).max()
    if np.isnan(max_magnitude):
        raise ImageError(path, "contains NaN")
    if max_magnitude > np.finfo(np.float16).max:
        raise ImageError(path, "contains values beyond float16's 65,504; scale the features down")
    return rows


def _read_coordinates(array: Any, row_count: int, path: Path) -> np.ndarray | None:
    """Return coordinates (row_count, 2), or None if there are none or `row_count` is 1.

    A single slide-level vector may be saved with the coordinates of all the tiles that it
    aggregates.
    """
    if array is None or row_count == 1:
        return None
    shape = tuple(size for size in array.shape if size != 1)
    if len(shape) != 2 or shape[0] != row_count or shape[1] > 4:
        raise ImageError(path, f"has {row_count:,} rows, but coordinates of shape {shape}")
    coordinates = np.asarray(array).reshape(shape)[:, :2].astype(np.float32)
    if not np.isfinite(coordinates).all():
        raise ImageError(path, "has coordinates that are not finite")
    return coordinates


def _find_array(arrays: Arrays, names: tuple[str, ...]) -> Any:
    original_names = {name.lower(): name for name in arrays}
    return next((arrays[original_names[name]] for name in names if name in original_names), None)


def _check_size(path: Path, size: int) -> None:
    if size > 9 * MAX_BAG_VALUES:  # as float64, with a margin for coordinates
        raise ImageError(path, _TOO_LARGE_REASON)


def _check_unpacked_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))


def _describe_npy(open_file: Callable[[], Any]) -> _LazyArray:
    def load_array() -> np.ndarray:
        with open_file() as file:
            return np.lib.format.read_array(file)

    with open_file() as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, _ = np.lib.format.read_array_header_2_0(file)
    return _LazyArray(shape, load_array)


@contextmanager
def _open_npy(path: Path) -> Iterator[Arrays]:
    yield {"features": _describe_npy(partial(path.open, "rb"))}


@contextmanager
def _open_npz(path: Path) -> Iterator[Arrays]:
    _check_unpacked_size(path)
    with zipfile.ZipFile(path) as archive:
        yield {
            name.removesuffix(".npy"): _describe_npy(partial(archive.open, name))
            for name in archive.namelist()
            if name.endswith(".npy")
        }


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Arrays]:
    """Yield the datasets, except links and external data, which would read other files."""
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        hard_link_names = [
            name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)
        ]
        arrays = {
            name: file[name] for name in hard_link_names if isinstance(file[name], h5py.Dataset)
        }
        yield {name: a for name, a in arrays.items() if not (a.external or a.is_virtual)}


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Arrays]:
    from safetensors import safe_open

    def load_array(name: str) -> np.ndarray:
        return _tensor_to_array(file.get_tensor(name))

    with safe_open(path, "pt") as file:  # NumPy has no bf16
        names = file.keys()
        yield {
            name: _LazyArray(tuple(file.get_slice(name).get_shape()), partial(load_array, name))
            for name in names
        }


@contextmanager
def _open_torch(path: Path) -> Iterator[Arrays]:
    """Yield the arrays. Tensors are memory-mapped, except in the legacy non-zip format."""
    import torch

    _check_unpacked_size(path)
    try:
        with _TORCH_ALLOWLIST_LOCK, torch.serialization.safe_globals(_list_numpy_globals()):
            saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        reason = "damaged, or contains pickled objects that could execute code; save a tensor"
        raise ImageError(path, reason) from error
    yield {
        str(name): _LazyArray(tuple(value.shape), partial(_tensor_to_array, value))
        if isinstance(value, torch.Tensor)
        else value
        for name, value in (saved if isinstance(saved, dict) else {"features": saved}).items()
        if isinstance(value, torch.Tensor | np.ndarray)
    }


def _list_numpy_globals() -> list[Any]:
    """Return what unpickling an array of numbers or strings needs. Object arrays are rejected."""
    functions = np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]
    dtype_classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdSU"}
    numpy_1_names = [(f, f"numpy.core.multiarray.{f.__name__}") for f in functions]  # type: ignore[union-attr]
    return [np.ndarray, np.dtype, *dtype_classes, *functions, *numpy_1_names]


def _tensor_to_array(tensor: Any) -> np.ndarray:
    """Copy the values, so that they do not depend on a memory-mapped file."""
    import torch

    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(dtype, copy=True).numpy()


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
    ".safetensors": _open_safetensors,
    ".pt": _open_torch,
    ".pth": _open_torch,
}
FEATURE_SUFFIXES = tuple(_OPENERS)
