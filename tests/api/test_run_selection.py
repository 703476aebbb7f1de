"""Run grouping in `compare`, and exclusion of leaked images in `compare` and `evaluate`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scenes import write_table

import capcli
from capcli.api import prediction_cache
from capcli.models.model_file import Model
from capcli.workspace.run import Run

COLORS = ["red", "green", "blue", "yellow"]
TRAINING_OPTIONS = {"width": 32, "epochs": 4, "lr": 0.01, "scst_epochs": 0}


def preprocess_folds(directory, name, splits):
    """Create a dataset that assigns each of four folds of 30 feature files to a split."""
    rows = [
        (f"{i}.npy", f"a {COLORS[i % 4]} ring", splits[i // 30], f"P{i // 2}")
        for i in range(120)
        if splits[i // 30]
    ]
    table = write_table(
        directory / f"{name}.csv", [("image", "caption", "split", "patient"), *rows]
    )
    capcli.preprocess("custom", table, name=name, workspace=directory / "capcli-work")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """Train f0, validated on fold 1, and f1, warm-started from f0 and tested on fold 1."""
    directory = tmp_path_factory.mktemp("experiment")
    generator, workspace = np.random.default_rng(0), directory / "capcli-work"
    for i in range(120):
        features = generator.normal(size=(3, 8)) + 6 * np.eye(8)[i % 4]
        np.save(directory / f"{i}.npy", features.astype(np.float32))
    preprocess_folds(directory, "d0", ["train", "val", "test", "test"])
    preprocess_folds(directory, "d1", ["train", "test", "val", "test"])
    capcli.train("d0", name="f0", workspace=workspace, **TRAINING_OPTIONS)
    capcli.train("d1", name="f1", start_from="f0", epochs=1, workspace=workspace)
    return directory


@pytest.fixture
def runs(experiment, tmp_path, monkeypatch):
    """Copy the workspace to the default location, and return its runs directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(experiment / "capcli-work", tmp_path / "capcli-work") / "runs"


def copy_run(runs, name, seed, changes=None):
    """Copy f0 with another seed. `changes` maps dotted config keys to values."""
    run = Run(shutil.copytree(runs / "f0", runs / name))
    config = json.loads(run.config_path.read_text())
    for key, value in ({"schedule.seed": seed} | (changes or {})).items():
        *sections, field = key.split(".")
        section = config
        for section_name in sections:
            section = section[section_name]
        section[field] = value
    run.config_path.write_text(json.dumps(config))
    return run


def remove_validation_images(runs):
    """Convert the model files to the 0.2.0 format, which records no validation images."""
    for path in runs.glob("*/model.safetensors"):
        replace(Model.load(path), validation_images=None).save(path)


def test_informative_model_passes_the_permutation_test(runs):
    result = capcli.evaluate("d0", model="f0")
    assert (result.images, result.groups) == (60, 30)
    assert result.permutation.uses_image and result.blind.beaten


def test_unfinished_seeds_are_reported_and_not_averaged(cli, runs):
    for seed in (0, 1):
        copy_run(runs, f"a-seed{seed}", seed)
    copy_run(runs, "a-seed2", 2, {"finished": False})
    copy_run(runs, "a-seed3", 3, {"finished": False}).model_path.unlink()
    result = cli("compare", "a", "--json")
    assert [group["runs"] for group in result.json()["groups"]] == [["a-seed0", "a-seed1"]]
    assert result.json()["unfinished_runs"] == ["a-seed2", "a-seed3"]
    assert "a-seed2 is unfinished" in result.err and "a-seed3 is unfinished" in result.err


def test_unfinished_run_is_labeled_in_tables_and_reports(cli, runs):
    for seed in (0, 1):
        copy_run(runs, f"b-seed{seed}", seed, {"finished": False, "schedule.epochs": 9})
    table = cli("compare", "f0", "b", "--format", "markdown").out
    assert "b-seed0 (unfinished)" in table and "b-seed1 (unfinished)" in table and "±" not in table
    result = cli("evaluate", "d0", "-m", "b-seed0", "--against", "b-seed1", "--report", "r.html")
    assert "b-seed0 is unfinished" in result.err
    assert all("b-seed0, b-seed1" in text for text in (result.out, Path("r.html").read_text()))


@pytest.mark.parametrize(
    ("key", "value", "setting"),
    [
        ("recipe.choice.magnification", 10, "magnification"),
        ("recipe.weights_hash", "abc", "features_weights_hash"),
        ("recipe.precision", "bf16", "feature_precision"),
        ("recipe.version", 1, "features_version"),
        ("precision", None, "precision"),
        ("fingerprint", "abc", "dataset_fingerprint"),
        ("chooses_epoch", False, "chooses_epoch"),
    ],
)
def test_runs_with_different_settings_are_not_grouped(runs, key, value, setting):
    copy_run(runs, "same", 1)
    copy_run(runs, "other", 2, {key: value})
    first, second = capcli.compare(["f0", "same", "other"]).groups
    assert (first.runs, second.runs) == (["f0", "same"], ["other"])
    assert second.settings == {setting: value}


@pytest.mark.parametrize(
    "initial_models", [("hf:a/model", "hf:b/model"), ("/a/best.st", "/b/best.st")]
)
def test_runs_from_different_initial_models_with_same_name_are_not_grouped(runs, initial_models):
    for seed, initial_model in enumerate(initial_models):
        copy_run(runs, f"c-seed{seed}", seed, {"start": initial_model})
    first, second = capcli.compare("c").groups
    assert first.settings != second.settings


@pytest.mark.parametrize("is_old_file", [False, True])
def test_validation_images_of_ancestor_runs_are_excluded(runs, is_old_file):
    if is_old_file:
        remove_validation_images(runs)
    table = capcli.compare(["f1", "f0"])
    assert (table.split, table.images, table.seen_in_training) == ("test", 30, 30)
    result = capcli.evaluate("d1", model="f1")
    assert (result.images, result.seen_in_training) == (30, 30)


def test_legacy_model_with_deleted_dataset_warns(cli, runs):
    remove_validation_images(runs)
    shutil.rmtree(runs.parent / "datasets/d0")
    assert "f0 does not record its validation images" in cli("evaluate", "d1", "-m", "f0").err


def test_split_used_entirely_for_model_selection_is_rejected(cli, experiment, runs, tmp_path):
    for path in experiment.glob("*.npy"):
        shutil.copy(path, tmp_path)
    preprocess_folds(tmp_path, "d2", ["train", "test", "val", None])
    assert "validated on all 30" in cli("compare", "f0", "--dataset", "d2", status=1).err


def test_validation_split_of_training_dataset_is_scored_with_warning(cli, runs):
    result = cli("evaluate", "d0", "-m", "f0", "--split", "val", "--json")
    assert (result.json()["images"], result.json()["used_for_selection"]) == (30, 30)
    assert "optimistic" in result.err
    for _ in range(2):  # the second call reads the cache
        table = capcli.compare("f0", split="val")
        assert (table.split, table.images, table.used_for_selection) == ("val", 30, 30)


def test_cached_texts_are_discarded_when_the_code_changes(runs, tmp_path, monkeypatch):
    def compare_with_source(source):
        (tmp_path / "module.py").write_text(source)
        prediction_cache._hash_code.cache_clear()
        return capcli.compare("f0").groups[0].scores["ROUGE-L"]

    monkeypatch.setattr(prediction_cache, "_PACKAGE_DIRECTORY", tmp_path)
    expected = compare_with_source("beam = 3")
    (cache_file,) = (runs / "f0/decoded").iterdir()
    cache_file.write_text(json.dumps(json.loads(cache_file.read_text()) | {"texts": ["x"] * 60}))
    assert compare_with_source("beam = 3") == 0
    assert compare_with_source("beam = 4") == expected > 0
    assert not cache_file.exists()


def test_against_file_may_cover_the_whole_dataset(experiment, runs):
    result = capcli.evaluate("d0", model="f0", against=experiment / "d0.csv")
    assert result.comparisons[0].scores["ROUGE-L"] == pytest.approx(100)


def test_compare_suggests_split_with_references(cli, experiment, runs, tmp_path):
    rows = [
        (f"{i}.npy", "a ring" * (i >= 60), "test" if i < 60 else "train") for i in range(30, 90)
    ]
    write_table(tmp_path / "t.csv", [("image", "caption", "split"), *rows])
    cli("preprocess", "custom", "t.csv", "--images", experiment)
    command = "compare", "f0", "--dataset", "custom", "--split"
    assert "--split from train" in cli(*command, "test", status=1).err
    cli(*command, "train")
