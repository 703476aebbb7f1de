"""All commands look up features in the same order: the store, then the encoder."""

import shutil
from pathlib import Path

import pytest
from scenes import ENCODER, render_scenes, write_table

from capcli.features.encoders.encoder import Encoder
from capcli.runtime import device

VERSION_1_WORKSPACE = Path(__file__).parents[1] / "specimens/version-1-images"


def test_stored_fp32_features_are_reused_on_bf16_hardware(cli, tmp_path, monkeypatch):
    render_scenes(tmp_path, 12)
    encoder_flags = "--encoder", ENCODER, "--image-size", 64
    cli("preprocess", "custom", "captions.csv", *encoder_flags, "--precision", "fp32")
    monkeypatch.setattr(device, "_has_native_bf16", lambda device: True)
    monkeypatch.setattr(
        Encoder, "encode", lambda *_: pytest.fail("stored features were encoded again")
    )
    cli("train", "--width", 8, "--epochs", 1)
    assert "precision:bf16|features:fp32" in cli("evaluate", "--json").json()["signature"]
    cli("caption", "0-0.png")


def test_caption_succeeds_with_damaged_shard(cli, trained, workspace):
    for shard in workspace.glob("features/*/*.h5"):
        data = shard.read_bytes()
        shard.write_bytes(data[:8000] + bytes(len(data) - 40_000) + data[-32_000:])
    scene = trained.scenes[5]
    assert cli("caption", trained.images / scene.name).out == f"{scene.caption}\n"


def test_version_1_features_of_16_bit_image_are_reencoded(cli, tmp_path):
    shutil.copytree(VERSION_1_WORKSPACE, tmp_path / "capcli-work")
    write_table(
        tmp_path / "t.csv",
        [("image", "caption"), (VERSION_1_WORKSPACE / "images/hot-pixel.png", "x")],
    )
    assert (
        cli("preprocess", "custom", "t.csv", "--precision", "fp32", "--json").json()["encoded"] == 1
    )


def test_version_1_model_reuses_current_features_of_8_bit_images(cli, monkeypatch):
    image = VERSION_1_WORKSPACE / "images/red.png"
    cli("preprocess", "custom", write_table(Path("t.csv"), [("image", "caption"), (image, "x")]))
    monkeypatch.setattr(
        Encoder, "encode", lambda *_: pytest.fail("stored features were encoded again")
    )
    assert cli("caption", image, "-m", VERSION_1_WORKSPACE / "runs/default").out.startswith("a")


def test_version_1_features_of_8_bit_images_are_reused(cli, tmp_path, monkeypatch):
    render_scenes(tmp_path, 12)
    command = "preprocess", "custom", "captions.csv", "--encoder", ENCODER, "--image-size", 64
    with monkeypatch.context() as version_1_patch:
        version_1_patch.setattr("capcli.features.encoders.network.RECIPE_VERSION", 1)
        assert "version 1" in cli(*command).out
    shutil.rmtree("capcli-work/datasets")
    monkeypatch.setattr("capcli.features.encoders.network.GridNetwork", None)
    assert "version 1" not in cli(*command).out
    cli("store", "prune", "--yes")
    cli("train", "--width", 8, "--epochs", 1)
    cli("caption", "0-0.png")
    assert cli("store", "verify", "--json").json()["images"] == 12
