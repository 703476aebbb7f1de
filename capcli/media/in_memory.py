"""Conversion of bytes, binary file objects and NumPy arrays to the views of a case."""

import io
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from capcli.config.recipe import RECIPE_VERSION
from capcli.dataset.records import ImageBytes
from capcli.errors import ImageError
from capcli.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from capcli.media.bit_depth import TO_8_BITS
from capcli.media.images import read_image_bytes
from capcli.media.views import list_view_paths

_DICOM_PREFIX = slice(128, 132)
_CHUNK_BYTES = 2**20


@runtime_checkable
class BinaryFile(Protocol):
    """A file object that was opened in binary mode."""

    def read(self, size: int = ..., /) -> bytes: ...


RawImage = bytes | bytearray | memoryview | BinaryFile | np.ndarray


def convert_raw_image(image: RawImage) -> list[ImageBytes | Image.Image]:
    """Return one view, or one per frame of a DICOM file. Raises `ImageError` for invalid input."""
    if isinstance(image, np.ndarray):
        return [_convert_array(image)]
    name = str(getattr(image, "name", f"<{type(image).__name__}>"))
    data = _read_file(image, name) if isinstance(image, BinaryFile) else bytes(image)
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(name, f"larger than {MAX_IMAGE_BYTES // 2**20:,} MiB")
    if data[_DICOM_PREFIX] == b"DICM":
        return list(_render_dicom_frames(data, name))
    return [ImageBytes(data, name)]


def _read_file(file: Any, name: str) -> bytes:
    """Read from the start of a seekable file, as `PIL.Image.open` does. Stop past the limit."""
    if isinstance(file, io.TextIOBase):
        raise ImageError(name, 'opened in text mode; open it with mode "rb"')
    buffer = io.BytesIO()
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        while buffer.tell() <= MAX_IMAGE_BYTES and (chunk := file.read(_CHUNK_BYTES)):
            buffer.write(chunk)
    except (OSError, ValueError) as error:  # ValueError: the file is closed
        raise ImageError(name, f"cannot be read ({error})") from error
    return buffer.getvalue()


def _render_dicom_frames(data: bytes, name: str) -> list[ImageBytes]:
    with TemporaryDirectory() as directory:
        (path := Path(directory, "image.dcm")).write_bytes(data)
        try:
            return [ImageBytes(read_image_bytes(frame), name) for frame in list_view_paths([path])]
        except ImageError as error:
            raise ImageError(name, error.reason) from error


def _convert_array(array: np.ndarray) -> Image.Image:
    """Convert an array to an image. Non-8-bit values are scaled as in a 16-bit or float TIFF."""
    name = f"<{array.dtype} array of shape {array.shape}>"
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ImageError(name, "expected the shape (H, W), (H, W, 1), (H, W, 3) or (H, W, 4)")
    if array.dtype.kind not in "buif":
        raise ImageError(name, "expected a boolean, integer or floating-point dtype")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise ImageError(name, f"more than {MAX_PIXELS:,} pixels; scale it down")
    if array.dtype.kind == "b":
        array = array.astype(np.uint8) * 255
    elif array.dtype != np.uint8:
        array = _scale_to_8_bits(array)
    return Image.fromarray(array)


def _scale_to_8_bits(array: np.ndarray) -> np.ndarray:
    scale = TO_8_BITS[RECIPE_VERSION]
    if array.ndim == 2:
        return scale(array)
    # Color in a conventional range keeps its brightness, even if the image is dark.
    low, high = array.min(), array.max()
    if low >= 0 and high <= 255:
        factor = 255 if array.dtype.kind == "f" and high <= 1 else 1
        return (array.astype(np.float32) * factor).round().astype(np.uint8)
    colors = scale(array[..., :3])
    return colors if array.shape[2] == 3 else np.dstack([colors, scale(array[..., 3])])
