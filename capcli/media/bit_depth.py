"""Conversion of 16-bit and float pixels to 8 bits, with one rule per recipe version."""

import numpy as np

_OUTLIER_FRACTION = 0.001  # of the values at each extreme; may be hot or dead pixels


def _scale_by_percentiles(values: np.ndarray) -> np.ndarray:
    """Scale with black and white levels that are continuous functions of two percentiles.

    A single pixel therefore cannot change the scale abruptly.
    """
    white_levels = _get_standard_white_levels(values)
    values, valid = _mask_invalid_values(values)
    valid_values = values[valid] if valid.any() else np.zeros(1)
    outlier_count = min(
        max(3, int(_OUTLIER_FRACTION * len(valid_values))), (len(valid_values) - 1) // 2
    )
    low, high = map(
        float,
        np.partition(valid_values, (outlier_count, -1 - outlier_count))[
            [outlier_count, -1 - outlier_count]
        ],
    )
    if low == high:  # the outliers are the only content on a uniform background
        low, high = float(valid_values.min()), float(valid_values.max())
    # Keep a standard white level if `high` reaches half of it. Interpolate between such levels.
    breakpoints = [0.0, *(point for level in white_levels for point in (level / 2, level))]
    white = max(high, float(np.interp(high, breakpoints, [0, *np.repeat(white_levels, 2)])))
    black = min(low, 0)
    if high > low:
        # Signed values, and those in a narrow band far above zero, stretch from low to high.
        signed, offset = -low / (high - low) / 0.1, (low / max(high, 1e-12) - 0.7) / 0.1
        stretch = float(np.clip(max(signed, offset), 0, 1))
        black, white = black + stretch * (low - black), white + stretch * (high - white)
    return _scale_range(values, valid, black, white)


def _scale_by_extremes(values: np.ndarray) -> np.ndarray:
    """Scale by the narrowest standard range that contains all values, or else by min and max."""
    white_levels = _get_standard_white_levels(values)
    values, valid = _mask_invalid_values(values)
    low, high = (values[valid].min(), values[valid].max()) if valid.any() else (0, 0)
    # Resampling overshoots a float image's range slightly.
    white = next(
        (level for level in white_levels if low >= -0.05 * high and high <= 1.05 * level), None
    )
    return _scale_range(values, valid, *((0, white) if white else (low, high)))


def _get_standard_white_levels(values: np.ndarray) -> tuple[int, ...]:
    return (1, 255, 4095, 65535) if values.dtype.kind == "f" else (255, 4095, 65535)


def _mask_invalid_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 values and a validity mask. NaN, infinity and extremes mark missing data."""
    values = values.astype(np.float32)
    return values, np.abs(values) < 1e30


def _scale_range(values: np.ndarray, valid: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (np.where(valid, values, black) - black) * (255 / max(white - black, 1e-12))
    return scaled.round().clip(0, 255).astype(np.uint8)


TO_8_BITS = {1: _scale_by_extremes, 2: _scale_by_percentiles}
