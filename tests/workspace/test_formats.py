"""Compatibility with earlier releases. Add a specimen per format version; never edit an old one."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from capcli import Captioner
from capcli.config.recipe import EncoderChoice
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.workspace.run import Run

SPECIMENS = sorted(Path(__file__).parents[1].glob("specimens/version-?/"))
IMAGES_SPECIMEN = Path(__file__).parents[1] / "specimens/version-1-images"  # default encoder
ADAPTERS_SPECIMEN = (
    Path(__file__).parents[1] / "specimens/version-2-adapters"
)  # tiny random base model
BAGS_SPECIMEN = Path(__file__).parents[1] / "specimens/version-2-bags"  # precomputed features
VERSION_3 = Path(__file__).parents[1] / "specimens/version-3"


@pytest.fixture(params=SPECIMENS, ids=lambda path: path.name)
def specimen(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "capcli-work")


def test_stored_models_reproduce_expected_captions(cli, specimen, tmp_path):
    assert cli("store", "verify", "--json").json()["images"] == 6
    expected_by_run = json.loads((specimen / "expected.json").read_bytes())
    for run, expected in expected_by_run.items():
        result = cli("evaluate", "-m", run, "--precision", "fp32", "--output", "out.json", "--json")
        assert json.loads((tmp_path / "out.json").read_bytes()) == expected["captions"]
        if expected["perplexity"]:  # None for question models
            assert result.json()["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert {run["name"] for run in cli("info", "--json").json()["runs"]} == set(expected_by_run)


def test_version_3_keeps_terms_completion_and_patient_hashes(cli, tmp_path):
    workspace = shutil.copytree(VERSION_3, tmp_path / "capcli-work")
    assert "For tests only." in cli("info", workspace / "runs/pieces/model.safetensors").out
    assert [Run(workspace / "runs" / name).is_finished() for name in ("pieces", "soft")] == [
        True,
        False,
    ]
    dataset = Dataset.load(workspace / "datasets/word/dataset.jsonl")
    assert dataset.records[1].views[0].patient_hash == f"{1:032x}"


def test_run_name_with_spaces_and_brackets_is_listed(cli, specimen):
    shutil.copytree(specimen / "runs/soft", specimen / "runs/soft (copy) [red]")
    assert "soft (copy) [red]" in cli("info").out


def test_stored_run_resumes(cli, specimen):
    assert len((specimen / "runs/soft/history.jsonl").read_text().splitlines()) == 2
    assert cli("train", "--name", "soft", "--resume", "--json").json()["epochs"] == 3


def bump_shard_version(specimen):
    with h5py.File(next(specimen.glob("features/*/*.h5")), "r+") as file:
        file.attrs["format_version"] = 99


def bump_dataset_version(specimen):
    (specimen / "datasets/word/dataset.jsonl").write_text('{"format_version": 99}\n')


def bump_model_version(specimen):
    path = specimen / "runs/soft/model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"format_version": "99"}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


def test_newer_run_format_version_is_rejected(cli, specimen):
    (specimen / "runs/soft/config.json").write_text('{"format_version": 99}')
    assert "format version 99" in cli("train", "--name", "soft", "--resume", status=1).err
    assert "format version 99" in cli("info").err


@pytest.mark.parametrize(
    "bump_version", [bump_shard_version, bump_dataset_version, bump_model_version]
)
def test_newer_file_format_version_is_rejected(cli, specimen, bump_version):
    bump_version(specimen)
    assert "format version 99" in cli("evaluate", "word", "-m", "soft", status=1).err


@pytest.mark.parametrize(
    ("overrides", "expected_name"),
    [
        ({}, "resnet50_clip.openai-ce9c7d0aa82c"),
        ({"precision": "bf16"}, "resnet50_clip.openai-24235d70e8bd"),
        ({"pooled": True}, "resnet50_clip.openai-de7e0e11b20d"),
        ({"tuned_hash": "ab12"}, "resnet50_clip.openai-1ca4a320789c"),
        ({"mean": (1e-7, 0.0, 1e20)}, "resnet50_clip.openai-918fa7092a61"),
        ({"choice": {"image_size": 96, "grid": 2}}, "resnet50_clip.openai-dd224eb705ee"),
        (
            {"choice": {"encoder": "hf:google/siglip2-base-patch16-224"}},
            "hf-google-siglip2-base-patch16-224-498b7b0452ae",
        ),
        (
            {
                "choice": {
                    "encoder": "test_resnet.r160_in1k",
                    "encoder_weights": "/weights/éé.safetensors",
                }
            },
            "test_resnet.r160_in1k-ca8d7ba56163",
        ),
    ],
)
def test_released_recipe_directory_names_are_stable(overrides, expected_name):
    (recipe,) = DatasetHeader.read(IMAGES_SPECIMEN / "datasets/default/dataset.jsonl").recipes
    if "choice" in overrides:
        overrides = {
            "choice": EncoderChoice(**{"encoder": recipe.choice.encoder} | overrides["choice"])
        }
    assert recipe.model_copy(update=overrides).name == expected_name


def test_released_model_uses_its_original_preprocessing(tmp_path):
    model = IMAGES_SPECIMEN / "runs/default/model.safetensors"
    captioner = Captioner.load(model, precision="fp32", workspace=tmp_path)
    for name, expected in json.loads((IMAGES_SPECIMEN / "expected.json").read_bytes()).items():
        (best,) = next(captioner.stream([IMAGES_SPECIMEN / "images" / name], beam=1)).captions
        assert best.text == expected["caption"]
        assert best.log_prob == pytest.approx(expected["log_prob"], abs=2e-3)


def test_stored_adapters_reproduce_expected_captions(tmp_path):
    load_options = {"encoder_weights": ADAPTERS_SPECIMEN / "base", "workspace": tmp_path}
    captioner = Captioner.load(
        ADAPTERS_SPECIMEN / "model.safetensors", precision="fp32", **load_options
    )
    for name, expected in json.loads((ADAPTERS_SPECIMEN / "expected.json").read_bytes()).items():
        (best,) = next(captioner.stream([IMAGES_SPECIMEN / "images" / name], beam=1)).captions
        assert best.text == expected["caption"]
        assert best.log_prob == pytest.approx(expected["log_prob"], abs=2e-2)


def test_released_store_evaluates_without_image_files(cli, tmp_path):
    shutil.copytree(IMAGES_SPECIMEN, tmp_path / "capcli-work")  # its image paths do not exist
    cli("evaluate", "--beam", 1, "--output", "out.json")
    expected = json.loads((IMAGES_SPECIMEN / "expected.json").read_bytes())["hot-pixel.png"]
    assert json.loads((tmp_path / "out.json").read_bytes())[0]["caption"] == expected["caption"]


def test_stored_bags_reproduce_scores_and_ood_flags(cli, tmp_path):
    shutil.copytree(BAGS_SPECIMEN, tmp_path / "capcli-work")
    assert cli("store", "verify", "--json").json()["images"] == 61
    result = cli("evaluate", "--precision", "fp32", "--by", "site", "--json").json()
    assert result["scores"]["BLEU-4"] == pytest.approx(100)
    assert result["perplexity"] == pytest.approx(2.09436, rel=1e-4)
    in_distribution, out_of_distribution = (
        2 * np.eye(8)[:1],
        9 * np.eye(8)[-1:] - 9 * np.eye(8)[-2:-1],
    )
    for bag, is_ood in ((in_distribution, False), (out_of_distribution, True)):
        np.save(tmp_path / "bag.npy", bag)
        assert cli("caption", "bag.npy", "--json").json()["unfamiliar"] is is_ood
