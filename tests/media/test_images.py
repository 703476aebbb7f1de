import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageFile

from capcli.errors import ImageError
from capcli.media.images import decode_image
from capcli.media.views import find_sources

RAMP = np.tile(np.linspace(0, 255, 64).round().astype(np.uint8), (32, 1))
COLOR_IMAGE = Image.fromarray(np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2]))


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    if file_format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, file_format, **options)
    return buffer.getvalue()


def decode_pixels(data, needed_size=224):
    return np.asarray(decode_image(data, "x.jpg", needed_size)).astype(int)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [
        *(("RGB", k) for k in ("PNG", "BMP", "TIFF", "WEBP", "JPEG", "HEIF")),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
    ],
)
def test_color_formats_decode_to_rgb(mode, file_format):
    image = COLOR_IMAGE.quantize() if mode == "P" else COLOR_IMAGE.convert(mode)
    expected = image.convert("RGB") if mode == "P" else COLOR_IMAGE  # a palette loses colors
    assert (
        np.abs(
            decode_pixels(
                encode_image(image, file_format, quality=95)
                if file_format != "TIFF"
                else encode_image(image, file_format)
            )
            - np.asarray(expected)
        ).mean()
        < 3
    )


@pytest.mark.parametrize(
    ("values", "file_format"),
    [
        (RAMP, "PNG"),
        (RAMP.astype(np.uint16) * 257, "PNG"),
        (RAMP.astype(">u2") * np.uint16(257), "TIFF"),
        (RAMP.astype(np.uint16) * 16, "PNG"),
        (RAMP.astype(np.int32) * 10 - 1000, "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (np.where(RAMP == 0, np.nan, RAMP / 255).astype(np.float32), "TIFF"),
    ],
)
def test_grayscale_of_any_bit_depth_is_scaled_to_8_bits(values, file_format):
    assert (
        np.abs(
            decode_pixels(encode_image(Image.fromarray(values), file_format)) - RAMP[..., None]
        ).max()
        <= 1
    )


def test_transparent_pixels_decode_as_white():
    palette = Image.new("P", (4, 4))
    for data in (
        encode_image(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG"),
        encode_image(palette, "PNG", transparency=0),
    ):
        assert (decode_pixels(data) == 255).all()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(COLOR_IMAGE.transpose(Image.Transpose.ROTATE_90), file_format, exif=exif)
    assert np.abs(decode_pixels(data) - np.asarray(COLOR_IMAGE)).mean() < 3


def test_large_jpeg_is_decoded_at_reduced_size():
    assert decode_pixels(encode_image(Image.new("RGB", (2000, 1000)), "JPEG")).shape == (
        500,
        1000,
        3,
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not an image"),
        (encode_image(COLOR_IMAGE, "JPEG")[:-100], "damaged"),
        (encode_image(Image.new("1", (13_000, 12_000)), "PNG"), "pixels"),
        (encode_image(Image.new("1", (20_000, 10_000)), "PNG"), "pixels"),
    ],
    ids=["empty", "truncated", "over the limit", "over Pillow's limit"],
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_invalid_image_error_states_the_reason(data, reason):
    with pytest.raises(ImageError, match=reason):
        decode_pixels(data)


def test_find_sources_skips_hidden_files_system_files_and_link_cycles(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    for name in ("B.JPG", "._B.JPG", "Thumbs.db", "sub/개.png"):
        (tmp_path / name).touch()
    assert [path.name for path in find_sources(tmp_path)] == ["B.JPG", "개.png"]


@pytest.mark.parametrize("max_value", [250, 1000, 4000, 4290, 30_000])
@pytest.mark.parametrize("outlier", [4400, 65_535, -3000])
def test_scaling_is_robust_to_one_outlier_pixel(max_value, outlier):
    values = (RAMP / 255 * max_value).astype(np.uint16 if outlier > 0 else np.int32)
    before = decode_pixels(encode_image(Image.fromarray(values), "TIFF"))
    values[0, 0] = outlier
    assert (
        np.abs(decode_pixels(encode_image(Image.fromarray(values), "TIFF")) - before)[1:].max() <= 1
    )
    assert before.max() >= 127


def test_narrow_value_range_is_stretched():
    values = 32_000 + RAMP.astype(np.uint16) * 8  # as CT is saved, with an offset
    assert (
        np.abs(decode_pixels(encode_image(Image.fromarray(values), "PNG")) - RAMP[..., None]).max()
        <= 1
    )


def encode_png_16(values):
    def pack_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    rows, columns, channels = values.shape
    header = struct.pack(">IIBBBBB", columns, rows, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (
        pack_chunk(b"IHDR", header),
        pack_chunk(b"IDAT", zlib.compress(scanlines)),
        pack_chunk(b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_tiff_16(values, compressed):
    body = values.astype("<u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if compressed else 1, 262: 2}
    tags |= {273: 8, 277: 3, 278: len(values), 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


@pytest.mark.parametrize("factor", [16, 257])
@pytest.mark.parametrize("layout", ["RGB", "RGBA", "LA", "TIFF", "deflated TIFF"])
def test_12_and_16_bit_color_is_scaled_to_8_bits(layout, factor):
    expected = RAMP[..., None] if layout == "LA" else np.asarray(COLOR_IMAGE)
    values = expected.astype(np.uint16) * factor
    if layout.endswith("A"):
        values = np.dstack([values, np.full(RAMP.shape, 65_535)])
    data = (
        encode_tiff_16(values, "deflated" in layout) if "TIFF" in layout else encode_png_16(values)
    )
    assert np.abs(decode_pixels(data) - expected).max() <= 1


def test_exif_tag_of_wrong_type_is_tolerated():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    data = encode_image(COLOR_IMAGE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    assert np.abs(decode_pixels(data) - np.asarray(COLOR_IMAGE)).mean() < 3


def test_cmyk_image_with_rgb_profile_is_decoded():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encode_image(COLOR_IMAGE.convert("CMYK"), "JPEG", quality=95, icc_profile=profile)
    assert np.abs(decode_pixels(data) - np.asarray(COLOR_IMAGE)).mean() < 3


def test_out_of_memory_raises_memory_error_not_image_error(monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", raise_memory_error)
    with pytest.raises(MemoryError, match=r"x\.jpg"):
        decode_pixels(encode_image(COLOR_IMAGE, "PNG"))
