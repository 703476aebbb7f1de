"""Detection of solid-color images, about which a model could only invent a caption."""

import zlib

import numpy as np
from PIL import Image

from capcli.media.images import decode_image

UNIFORM_IMAGE_REASON = "a blank image: every pixel has the same color"

_MAX_UNIFORM_RANGE = 2  # of 255; lossy codecs add this much noise to a solid color
_ENTROPY_SAMPLE_BYTES = 1024
_DECODE_SIZE = 224


def is_uniform(image: Image.Image) -> bool:
    """Return whether an RGB image is one solid color."""
    # Nearest-neighbor sampling rules out nearly every image without a pass over its pixels.
    sample = image.resize((8, 8), Image.Resampling.NEAREST)
    return all(
        np.ptp(candidate.getextrema(), axis=1).max() <= _MAX_UNIFORM_RANGE
        for candidate in (sample, image)
    )


def is_blank_file(data: bytes, name: object) -> bool:
    """Return whether the image file `data` is one solid color.

    Such a file is repetitive outside its metadata, so most other files need no decoding.
    """
    if len(data) >= 8 * _ENTROPY_SAMPLE_BYTES:
        starts = (len(data) // 2, len(data) - _ENTROPY_SAMPLE_BYTES)
        samples = (data[start : start + _ENTROPY_SAMPLE_BYTES] for start in starts)
        if all(len(zlib.compress(sample, 1)) > 0.9 * len(sample) for sample in samples):
            return False
    return is_uniform(decode_image(data, name, _DECODE_SIZE))
