"""Grayscale TIFF samples that Pillow decodes without regard to their sign or polarity."""

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

_UNSIGNED, _SIGNED = (1,), (2,)  # values of SampleFormat
_WHITE_IS_ZERO = 0  # a value of PhotometricInterpretation


def get_corrected_dtype(image: Image.Image) -> type[np.integer] | None:
    """Return the samples' type where Pillow's mode has the opposite signedness."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return None
    sample_format = image.tag_v2.get(ExifTags.Base.SampleFormat, _UNSIGNED)
    if (image.mode, sample_format) == ("L", _SIGNED):
        return np.int8
    return np.uint32 if (image.mode, sample_format) == ("I", _UNSIGNED) else None


def needs_inversion(image: Image.Image) -> bool:
    """Return whether 0 is white in a 16-bit or float TIFF. Pillow inverts only 8-bit samples."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode.startswith(("I", "F"))
        and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    )
