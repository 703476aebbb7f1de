"""The background on which an image with transparent pixels is displayed."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

_WHITE, _GRAY = (255, 255, 255), (128, 128, 128)
_ANALYSIS_SIZE = 128
_MIN_LIGHT_LUMA = 216  # of 255; lighter content is hard to see on white
_MAX_LIGHT_OUTLINE_FRACTION = 0.2


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` on white, or on gray if white would hide its content. Return RGB."""
    flattened = Image.new("RGB", image.size, _GRAY if needs_gray_background(image) else _WHITE)
    rgba = _to_rgba(image)
    flattened.paste(rgba, mask=rgba)
    return flattened


def needs_gray_background(image: Image.Image) -> bool:
    """Return whether much of the outline between content and transparency is near white."""
    rgba = _to_rgba(image)
    if rgba.getchannel("A").getextrema()[0] == 255:
        return False
    thumbnail = rgba.resize((_ANALYSIS_SIZE, _ANALYSIS_SIZE), Image.Resampling.BOX)
    luma, alpha = np.moveaxis(np.asarray(thumbnail.convert("LA"), np.float32), 2, 0)
    neighborhoods = sliding_window_view(np.pad(alpha, 1, "edge"), (3, 3))
    outline = alpha - neighborhoods.min((2, 3))
    light_outline = outline[luma >= _MIN_LIGHT_LUMA]
    return bool(light_outline.sum() > _MAX_LIGHT_OUTLINE_FRACTION * outline.sum())


def _to_rgba(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGBA" else image.convert("RGBA")  # `convert` always copies
