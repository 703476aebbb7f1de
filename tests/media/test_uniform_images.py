"""A solid-color image is skipped and listed, unless its case has another view."""

import pytest
from PIL import Image
from scenes import ENCODER, render_scenes, write_table

import capcli
from capcli.errors import ImageError


def test_blank_image_is_skipped_and_a_blank_slice_is_kept(cli, tmp_path):
    rows = [("image", "caption"), *(scene[:2] for scene in render_scenes(tmp_path, 12))]
    for name in ("blank.png", "slice.png"):
        Image.new("RGB", (64, 48), "white").save(tmp_path / name)
    table = write_table(tmp_path / "a.csv", [*rows, ("blank.png", "x"), ("slice.png;0-0.png", "y")])
    encoder_options = "--encoder", ENCODER, "--image-size", 64
    result = cli("preprocess", "custom", table, *encoder_options, "--json").json()
    (skipped,) = result["skipped"]
    assert skipped["path"].endswith("blank.png") and "blank image" in skipped["reason"]
    assert sum(result["cases"].values()) == 13

    cli("train", "--width", 8, "--epochs", 1)
    Image.new("L", (64, 48)).save(tmp_path / "unstored.jpg")  # blank.png has the slice's key
    result = cli("caption", "blank.png", "unstored.jpg", "0-1.png", status=1)
    assert result.out.startswith("0-1.png\t") and result.err.count("a blank image") == 2
    cli("caption", "--case", "blank.png", "0-1.png")
    with pytest.raises(ImageError, match="a blank image"):
        capcli.Captioner.load().caption(Image.new("RGB", (8, 8)))
