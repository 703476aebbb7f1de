"""Reading of image files, and the single decoding path to RGB pixels."""

import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from capcli.config.recipe import RECIPE_VERSION
from capcli.errors import ImageError
from capcli.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from capcli.media.archive import find_container, read_embedded_image
from capcli.media.bit_depth import TO_8_BITS
from capcli.media.dicom import is_dicom, render_frame
from capcli.media.feature_files import is_feature_file
from capcli.media.file_checks import check_is_file
from capcli.media.slide_formats import SLIDE_SUFFIXES, TIFF_SUFFIXES, may_start_with_label
from capcli.media.tiff_samples import get_corrected_dtype, needs_inversion
from capcli.media.transparency import flatten_transparency, needs_gray_background

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".jp2"),
)
# Overrides of the default display (Pillow's pixels on white). Content keys include these strings.
_GRAY_BACKGROUND, _TIFF_SAMPLES = DISPLAY_OVERRIDES = ("background=gray", "samples=tiff")
# Pillow supports more formats, such as EPS, for which it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_TOO_MANY_PIXELS_REASON = f"more than {MAX_PIXELS:,} pixels; scale it down or cut it into tiles"
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_TRANSPOSE_BY_ORIENTATION = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's raw modes for 16-bit color, with their byte order: big, little or native.
_COLOR_16_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_MAX_CONCURRENT_PIXELS = 2**24
# Larger images are decoded one at a time. One thread, unlike a lock, also reuses one malloc arena.
_LARGE_IMAGE_EXECUTOR = ThreadPoolExecutor(1, "capcli-decode")


def find_files(directory: Path) -> Iterator[Path]:
    """Yield files recursively in name order, except hidden files, system files and workspaces."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(Path(parent).resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX", "capcli-work"))
            and Path(parent, name).resolve() not in visited
        )
        for name in sorted(names):
            if not name.startswith(".") and name.lower() not in _SYSTEM_FILES:
                yield Path(parent, name)


def is_image_name(text: str) -> bool:
    return text.strip().lower().endswith(IMAGE_SUFFIXES)


def build_frame_path(file: Path, frame_index: int) -> Path:
    """Return the virtual path of one frame of the DICOM `file`."""
    return file / f"frame-{frame_index + 1}"


def read_image_bytes(path: Path) -> bytes:
    """Return the contents of an image file. For DICOM, return only the rendered pixels.

    Raises:
        ImageError: `path` is unreadable, too large or not an ordinary image.
    """
    try:
        if container := find_container(path):
            return read_embedded_image(container, path)
        if path.suffix.lower() in TIFF_SUFFIXES and may_start_with_label(path):
            raise ImageError(path, "a whole slide, but this model reads ordinary images")
        if not is_image_name(path.name):
            if is_feature_file(path) or path.suffix.lower() in SLIDE_SUFFIXES:
                raise ImageError(path, "not an ordinary image, which this model reads")
            if is_dicom(path):
                return render_frame(path, 0)
            if (frame := re.fullmatch(r"frame-(\d+)", path.name)) and is_dicom(path.parent):
                return render_frame(path.parent, int(frame[1]) - 1)
        if path.is_dir():
            raise ImageError(path, "a directory with no images")
        check_is_file(path)
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ImageError(path, f"larger than {MAX_IMAGE_BYTES // 2**20:,} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ImageError(path, str(error.strerror).lower()) from error


def compute_content_key(data: bytes) -> str:
    """Return the SHA-256 of `data`, which identifies an image in the feature store."""
    return hashlib.sha256(data).hexdigest()


def decode_image(
    data: bytes,
    name: object,
    needed_size: int,
    version: int = RECIPE_VERSION,
    downscale: Callable[[Image.Image], Image.Image] | None = None,
) -> Image.Image:
    """Decode to upright RGB, as a recipe of `version` reads the image.

    A large JPEG is decoded at a fraction of its size, at least twice `needed_size`. An image that
    still has over 2**24 pixels is passed through `downscale` before another such image is decoded.
    The default fits it into a square of twice `needed_size`.
    """

    def decode_and_downscale() -> Image.Image:
        rgb = to_rgb(image, version)
        return downscale(rgb) if downscale else fit_within(rgb, 2 * needed_size)

    with _open_image(data, name) as image:
        image.draft(None, (2 * needed_size, 2 * needed_size))
        if image.width * image.height <= _MAX_CONCURRENT_PIXELS:
            return to_rgb(image, version)
        return _run_exclusively(decode_and_downscale, image)


def fit_within(image: Image.Image, size: int) -> Image.Image:
    """Downscale to at most `size` pixels per side. `Image.thumbnail` can round a side to 0."""
    scale = min(1, size / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


def find_display_override(data: bytes, name: object) -> str | None:
    """Return the member of `DISPLAY_OVERRIDES` that `decode_image` applies to `data`, if any."""
    with _open_image(data, name) as image:
        if get_corrected_dtype(image) or needs_inversion(image):
            return _TIFF_SAMPLES
        if not image.has_transparency_data or image.mode.startswith(("I", "F")):
            return None
        if image.width * image.height <= _MAX_CONCURRENT_PIXELS:
            is_on_gray = needs_gray_background(_apply_exif_orientation(image))
        else:
            is_on_gray = _run_exclusively(
                lambda: needs_gray_background(_apply_exif_orientation(image)), image
            )
        return _GRAY_BACKGROUND if is_on_gray else None


def check_image(data: bytes, name: object, max_pixels: int = MAX_PIXELS) -> None:
    """Raise `ImageError` if the header is invalid or the image exceeds `max_pixels`."""
    with _open_image(data, name) as image:
        if image.width * image.height > max_pixels:
            raise ImageError(name, f"more than {max_pixels:,} pixels; scale it down")


def is_8_bit(data: bytes, name: object) -> bool:
    """Return whether the image is 8-bit, so that all recipe versions decode it identically."""
    with _open_image(data, name) as image:
        return not image.mode.startswith(("I", "F")) and not _match_color_16_raw_mode(image)


def has_more_frames(data: bytes, name: object) -> bool:
    """Return whether there are several frames, excluding MPO and HEIF previews or depth maps."""
    with _open_image(data, name) as image:
        return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)


def to_rgb(image: Image.Image, version: int = RECIPE_VERSION) -> Image.Image:
    """Convert as a viewer would: apply EXIF orientation, scale to 8 bits and remove alpha."""
    if version > 1 and _match_color_16_raw_mode(image):
        values = _decode_color_16(image)
        channel_count = 1 if values.shape[2] == 2 else 3
        alpha = (values[..., channel_count:] >> 8).astype(np.uint8)
        image = Image.fromarray(np.dstack([TO_8_BITS[version](values[..., :channel_count]), alpha]))
    dtype, is_inverted = get_corrected_dtype(image), needs_inversion(image)
    image = _apply_exif_orientation(image)
    if dtype or image.mode.startswith(("I", "F")):
        pixels = TO_8_BITS[version](np.asarray(image).view(dtype) if dtype else np.asarray(image))
        image = Image.fromarray(255 - pixels if is_inverted else pixels)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # viewers ignore a mismatched profile
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    elif image.has_transparency_data:
        image = flatten_transparency(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_to_square(image: Image.Image, size: int, interpolation: str) -> np.ndarray:
    """Resize the whole image to uint8 (size, size, 3), without cropping."""
    return np.asarray(image.resize((size, size), Image.Resampling[interpolation.upper()]))


def _run_exclusively[Result](decode: Callable[[], Result], image: Image.Image) -> Result:
    """Run `decode` and free the pixels of `image` before the next large image is decoded."""

    def decode_and_close() -> Result:
        with closing(image):
            return decode()

    return _LARGE_IMAGE_EXECUTOR.submit(decode_and_close).result()


def _open_with_pillow(data: bytes) -> Image.Image:
    """Open `data`. The HEIF plugin is not registered, as that would alter Pillow globally."""
    if pillow_heif.get_file_mimetype(data[:12]).startswith("image/hei"):
        with suppress(SyntaxError):  # AVIF can carry the same brand
            return pillow_heif.HeifImageFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=_FORMATS)


@contextmanager
def _open_image(data: bytes, name: object) -> Iterator[Image.Image]:
    """Yield the opened image, and convert decoding errors inside the block to `ImageError`."""
    try:
        with _open_with_pillow(data) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(name, _TOO_MANY_PIXELS_REASON)
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(name, _TOO_MANY_PIXELS_REASON) from error
    except UnidentifiedImageError as error:
        raise ImageError(name, "not an image in a known format") from error
    except Exception as error:  # Pillow's decoders raise many exception types on damaged data
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            raise MemoryError(
                f"{name} is too large to decode in the available memory. Scale it down."
            ) from error
        raise ImageError(name, f"damaged image ({error})") from error


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Rotate or flip `image` by its EXIF orientation.

    `ImageOps.exif_transpose` also rewrites the tags, and fails on a tag of the wrong type.
    """
    image.load()  # Pillow rotates a TIFF while loading it, and removes the tag
    try:
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose tags cannot be read
        return image
    return image if transpose is None else image.transpose(transpose)


def _match_color_16_raw_mode(image: Image.Image) -> re.Match[str] | None:
    """Match the raw mode of a 16-bit color PNG or TIFF image that is not loaded yet."""
    if isinstance(image, ImageFile.ImageFile) and image.format in ("PNG", "TIFF") and image.tile:
        arguments = image.tile[0].args
        return _COLOR_16_RAW_MODE.fullmatch(
            str(arguments[0] if isinstance(arguments, tuple) else arguments)
        )
    return None


def _decode_color_16(image: Image.Image) -> np.ndarray:
    """Return EXIF-oriented 16-bit values (rows, columns, channels).

    Pillow keeps only the high bytes of 16-bit color. Decoding again with the opposite byte order
    yields the low bytes.
    """
    mode_match = _match_color_16_raw_mode(image)
    assert mode_match and isinstance(image, ImageFile.ImageFile) and image.fp
    image.fp.seek(0)
    data = image.fp.read()

    def decode_raw_mode(raw_mode: str) -> np.ndarray:
        reopened = Image.open(io.BytesIO(data), formats=_FORMATS)
        reopened.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in reopened.tile
        ]
        return np.asarray(_apply_exif_orientation(reopened))

    channels, byte_order = mode_match.groups()
    if channels == "LA":  # its four bytes fit one RGBA pixel
        return decode_raw_mode("RGBA").view(">u2")
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    low_bytes = decode_raw_mode(f"{channels};16{'L' if is_big_endian else 'B'}")
    return decode_raw_mode(mode_match[0]).astype(np.uint16) << 8 | low_bytes
