import pickle
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch

from capcli.errors import ImageError
from capcli.media import feature_files
from capcli.media.attention import NO_TILE, Layout
from capcli.media.bags import Features
from capcli.media.feature_files import compute_features_key, read_features

ROWS = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
COORDS = np.array([[512, 256], [768, 256], [512, 768]])


def save_arrays(path, **arrays):
    match path.suffix:
        case ".npy":
            np.save(path, *arrays.values())
        case ".npz":
            np.savez(path, **arrays)
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        case ".safetensors":
            safetensors.numpy.save_file(arrays, path)
        case ".pt":
            tensors = {name: torch.tensor(array) for name, array in arrays.items()}
            torch.save(tensors if len(tensors) > 1 else tensors.popitem()[1], path)
    return path


@pytest.mark.parametrize("extension", ["npy", "npz", "h5", "safetensors", "pt"])
def test_every_format_round_trips_rows_and_coordinates(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    assert compute_features_key(
        read_features(save_arrays(path, feat=ROWS))
    ) == compute_features_key(Features(ROWS))
    np.testing.assert_array_equal(read_features(save_arrays(path, any_name=ROWS[0])).rows, ROWS[:1])
    if extension != "npy":
        bag = read_features(save_arrays(path, coords=COORDS, features=ROWS))
        assert Layout.from_bag(bag).cells.tolist() == [[0, 1], [NO_TILE, NO_TILE], [2, NO_TILE]]


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"features": ROWS[:0]}, "an empty bag"),
        ({"features": ROWS * np.nan}, "NaN"),
        ({"features": ROWS * 1e6}, "beyond float16"),
        ({"features": np.ones((2, 3, 4))}, "shape"),
        ({"coords": COORDS}, "patching step"),
        ({"a": ROWS, "b": ROWS}, "name one of them"),
        ({"features": ROWS, "coords": COORDS[:2]}, "3 rows"),
    ],
)
def test_invalid_bag_error_names_file_and_reason(tmp_path, arrays, reason):
    with pytest.raises(ImageError, match=f"a.h5: .*{reason}"):
        read_features(save_arrays(tmp_path / "a.h5", **arrays))


@pytest.mark.parametrize("extension", ["pt", "npy"])
def test_pickled_code_is_not_executed(tmp_path, extension):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "a.pt").write_bytes(pickle.dumps(TouchOnUnpickle(), protocol=2))
    np.save(tmp_path / "a.npy", np.array([TouchOnUnpickle()]))
    with pytest.raises(ImageError):
        read_features(tmp_path / f"a.{extension}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("numpy_module", [b"numpy._core", b"numpy.core"])
def test_pt_file_with_numpy_arrays_is_read(tmp_path, numpy_module):
    torch.save({"features": ROWS, "coords": COORDS, "mpp": np.float64(0.5)}, tmp_path / "saved.pt")
    with (
        zipfile.ZipFile(tmp_path / "saved.pt") as source,
        zipfile.ZipFile(tmp_path / "a.pt", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", numpy_module))
    bag = read_features(tmp_path / "a.pt")
    np.testing.assert_array_equal(bag.rows, ROWS)
    np.testing.assert_array_equal(bag.tiles[:, :2], COORDS)
    torch.save(ROWS, tmp_path / "b.pt")
    np.testing.assert_array_equal(read_features(tmp_path / "b.pt").rows, ROWS)


def test_pt_file_with_an_object_array_is_rejected(tmp_path):
    torch.save(np.array([Path("a")]), tmp_path / "a.pt")
    with pytest.raises(ImageError, match="could execute code"):
        read_features(tmp_path / "a.pt")


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "safetensors", "pt"])
def test_oversized_bag_is_rejected_before_loading(tmp_path, monkeypatch, suffix):
    rows = np.ones((2048, 1024), np.float16)
    path = save_arrays(tmp_path / f"a.{suffix}", features=rows)
    read_features(path)  # imports the format's library
    monkeypatch.setattr(feature_files, "MAX_BAG_VALUES", rows.size - 1)
    monkeypatch.setattr(feature_files, "_tensor_to_array", lambda _: pytest.fail("loaded"))
    tracemalloc.start()
    with pytest.raises(ImageError, match="save fewer tiles"):
        read_features(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < rows.nbytes / 4


def test_pooling_is_deterministic_and_preserves_a_small_outlier_cluster():
    rows = np.random.default_rng(0).normal(size=(20_000, 32)).astype(np.float32)
    rows[:10] += 12
    bag = Features.from_tiles(rows, np.zeros((len(rows), 2)))
    pooled = bag.pool_rows(128)
    assert len(pooled.rows) <= 128 and np.array_equal(pooled.rows, bag.pool_rows(128).rows)
    row_indexes = pooled.tiles[:, 2].astype(int)
    assert pooled.rows[row_indexes[:10]].mean(1).min() > 11
    np.testing.assert_allclose(
        pooled.rows[row_indexes[77]], rows[row_indexes == row_indexes[77]].mean(0), atol=2e-3
    )
