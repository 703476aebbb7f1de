"""Images whose display overrides the default, their keys, and blank files."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

from capcli.dataset.records import View
from capcli.errors import ImageError
from capcli.media.blank_images import is_blank_file
from capcli.media.images import compute_content_key, decode_image
from capcli.media.view_keys import compute_image_key, read_verified_bytes


def encode_image(image, file_format="PNG", **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def render_logo(*colors, hidden_color=(0, 0, 0, 0)):
    logo = Image.new("RGBA", (300, 60), hidden_color)
    for index, color in enumerate(colors):
        ImageDraw.Draw(logo).rectangle((20 + 60 * index, 20, 50 + 60 * index, 40), color)
    return logo


@pytest.mark.parametrize("file_format", ["PNG", "GIF", "WEBP", "TIFF"])
@pytest.mark.parametrize("hidden_color", [(0, 0, 0, 0), (255, 255, 255, 0)])
@pytest.mark.parametrize(
    "colors", [["white"], ["#f0f0f0"], ["black"], ["white", "black", "navy"]], ids=str
)
def test_every_part_of_a_logo_stays_visible(file_format, hidden_color, colors):
    data = encode_image(render_logo(*colors, hidden_color=hidden_color), file_format)
    luma = np.asarray(decode_image(data, "logo", 224).convert("L")).astype(int)
    assert np.abs(luma[30, 35::60][: len(colors)] - luma[0, 0]).min() > 100


def test_only_images_with_gray_background_get_a_derived_key(tmp_path):
    for image in (render_logo("black"), render_logo("white", hidden_color="blue")):
        assert compute_image_key(data := encode_image(image), "a") == compute_content_key(data)
    (path := tmp_path / "a.png").write_bytes(data := encode_image(render_logo("white")))
    assert compute_image_key(data, path) != compute_content_key(data)
    # capcli 0.2.0 stored the second key.
    for key in (compute_image_key(data, path), compute_content_key(data)):
        assert read_verified_bytes(View(path, key)) == data
    with pytest.raises(ImageError, match=r"a\.png: the file has changed"):
        read_verified_bytes(View(path, compute_content_key(b"")))


@pytest.mark.parametrize(
    ("dtype", "black", "white", "photometric"),
    [
        ("u2", 65535, 0, "miniswhite"),
        ("f4", 1, 0, "miniswhite"),
        ("i1", -128, 127, "minisblack"),
        ("u4", 0, 4e9, "minisblack"),
    ],
)
def test_tiff_sign_and_polarity_are_respected(dtype, black, white, photometric):
    values = np.tile(np.linspace(black, white, 256), (8, 1)).astype(dtype)
    tifffile.imwrite(buffer := io.BytesIO(), values, photometric=photometric)
    data = buffer.getvalue()
    np.testing.assert_allclose(
        np.asarray(decode_image(data, "a", 224))[0, :, 0], range(256), atol=1
    )
    assert compute_image_key(data, "a") != compute_content_key(data)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "BMP", "WEBP", "TIFF"])
def test_blank_file_is_distinguished_from_one_with_a_small_mark(file_format):
    image = Image.new("RGB", (1200, 900), (200, 30, 90))
    assert is_blank_file(encode_image(image, file_format), "a")
    image.paste("white", (3, 3, 7, 7))
    assert not is_blank_file(encode_image(image, file_format), "a")
