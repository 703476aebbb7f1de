import os
import pickle
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from capcli.errors import CapcliError, DamagedFileError
from capcli.features.store.features import FeatureSet, list_shard_paths
from capcli.features.store.maintenance import verify_store
from capcli.media import identity as key_module
from capcli.media.bags import Features
from capcli.media.images import compute_content_key
from capcli.progress import SILENT


def make_key(seed):
    return compute_content_key(bytes([seed]))


def make_grid(seed):
    return np.random.default_rng(seed).normal(size=(4, 8)).astype(np.float16)


def write_shards(store, recipe, *shards):
    for seeds in shards:
        with FeatureSet(store, recipe).open_writer() as add_entry:
            for seed in seeds:
                add_entry(make_key(seed), Features(make_grid(seed)))
    return FeatureSet(store, recipe)


@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=1, max_size=4), st.randoms())
def test_entries_round_trip_in_any_read_order(tmp_path_factory, recipe, shards, random):
    features = pickle.loads(
        pickle.dumps(write_shards(tmp_path_factory.mktemp("store"), recipe, *shards))
    )
    requested_seeds = random.choices([seed for seeds in shards for seed in seeds], k=9)
    np.testing.assert_array_equal(
        [features.read(make_key(seed)).rows for seed in requested_seeds],
        [make_grid(seed) for seed in requested_seeds],
    )


def test_shard_is_readable_with_h5py(tmp_path, recipe):
    with h5py.File(write_shards(tmp_path, recipe, [1, 2]).shards[0].path) as file:
        assert file["features"].chunks is None
        assert file["keys"][1].decode() == make_key(2)
        np.testing.assert_array_equal(file["features"][1], make_grid(2))


def test_feature_sets_are_isolated_by_recipe(tmp_path, recipe):
    write_shards(tmp_path, recipe, [1])
    assert make_key(1) not in FeatureSet(tmp_path, recipe.copy_with_precision("bf16"))


def test_interrupted_writer_flushes_pending_entries(tmp_path, recipe):
    with pytest.raises(KeyboardInterrupt), FeatureSet(tmp_path, recipe).open_writer() as add_entry:
        add_entry(make_key(1), Features(make_grid(1)))
        raise KeyboardInterrupt
    assert make_key(1) in FeatureSet(tmp_path, recipe)


@given(st.floats(0, 0.999), st.booleans())
def test_corruption_at_any_offset_is_detected_or_harmless(
    tmp_path_factory, recipe, position_fraction, truncate
):
    store = tmp_path_factory.mktemp("store")
    path = write_shards(store, recipe, range(40)).shards[0].path
    data = path.read_bytes()
    offset = int(position_fraction * len(data))
    path.write_bytes(
        data[:offset]
        if truncate
        else (data[:offset] + bytes(16) + data[offset + 16 :])[: len(data)]
    )
    try:
        stored = FeatureSet(store, recipe)
        actual = [stored.read(make_key(seed)).rows for seed in range(40)]
    except CapcliError:
        assert list(verify_store(store, SILENT).damaged) == [path]
    else:  # only padding was overwritten
        np.testing.assert_array_equal(actual, [make_grid(seed) for seed in range(40)])


def test_repair_retains_intact_rows_for_open_reader(tmp_path, recipe):
    reader = write_shards(tmp_path, recipe, [1, 2, 3])
    (path,) = list_shard_paths(reader.directory)
    path.write_bytes(path.read_bytes().replace(make_grid(2).tobytes(), bytes(64)))
    with pytest.raises(DamagedFileError, match=path.name):
        reader.read(make_key(2))
    repairer = FeatureSet(tmp_path, recipe)
    assert repairer.repair({make_key(2)}) == [path]
    assert [make_key(seed) in repairer for seed in (1, 2, 3)] == [True, False, True]
    np.testing.assert_array_equal(reader.read(make_key(3)).rows, make_grid(3))


@pytest.mark.parametrize(("platform", "expected_reads"), [("linux", 1), ("win32", 2)])
def test_content_keys_are_cached_until_file_changes(
    tmp_path, monkeypatch, platform, expected_reads
):
    def get_current_key():
        return key_module.identify_images(tmp_path, [image], SILENT)[image].key

    image, reads = tmp_path / "a.bmp", []
    Image.new("RGB", (4, 4), "red").save(image)
    monkeypatch.setattr(key_module, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(key_module, "_MIN_FILE_AGE_SECONDS", -1)
    monkeypatch.setattr(
        key_module, "read_image_bytes", lambda path: reads.append(path) or path.read_bytes()
    )
    assert get_current_key() == get_current_key() == compute_content_key(image.read_bytes())
    assert len(reads) == expected_reads
    original_stat = image.stat()
    time.sleep(0.02)
    Image.new("RGB", (4, 4), "blue").save(image)
    os.utime(image, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_current_key() == compute_content_key(image.read_bytes())
