"""DICOM's display pipeline, from stored values to 8-bit pixels.

pydicom applies each transform. This module orders them, and first normalizes the encodings of
their parameters that pydicom misreads or rejects.
"""

from typing import Any

import numpy as np

from capcli.config.recipe import RECIPE_VERSION
from capcli.media.bit_depth import TO_8_BITS

# An enhanced multi-frame file keeps each frame's rescale and window in these.
_FRAME_SEQUENCES = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def to_display_pixels(pixels: np.ndarray, dataset: Any, frame_index: int) -> np.ndarray:
    """Return uint8 (rows, columns) or (rows, columns, 3). Modifies `dataset`."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _apply_palette(pixels, dataset)
    if pixels.ndim == 3:
        return _scale_to_8_bits(pixels, dataset.BitsStored)
    _merge_frame_attributes(dataset, frame_index)
    if pixels.itemsize <= 2 and _get_window_width(dataset) > 0:
        # A window is pointwise, so transforming each level once is faster and equivalent.
        minimum = int(pixels.min())
        levels = np.arange(minimum, int(pixels.max()) + 1).astype(pixels.dtype)
        return _transform_grayscale(levels, dataset).take(pixels.astype(np.intp) - minimum)
    return _transform_grayscale(pixels, dataset)


def _transform_grayscale(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    values = _apply_modality_transform(pixels, dataset)
    return _apply_presentation_transform(_apply_voi_transform(values, dataset), dataset)


def _get_window_width(dataset: Any) -> float:
    """Return the width of the first window, or 0 if there is none."""
    if dataset.get("WindowCenter") is None:
        return 0
    return np.ravel(dataset.get("WindowWidth") or 0)[0]


def _merge_frame_attributes(dataset: Any, frame_index: int) -> None:
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or []
    for group in (*shared_groups, *frame_groups[frame_index : frame_index + 1]):
        for keyword in _FRAME_SEQUENCES:
            for attributes in (group.get(keyword) or [])[:1]:
                dataset.update(attributes)


def _apply_modality_transform(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    if not dataset.get("RescaleSlope") or dataset.get("RescaleIntercept") is None:
        dataset.pop("RescaleSlope", None)
    if _has_lut(dataset, "ModalityLUTSequence"):
        _normalize_lut(dataset.ModalityLUTSequence[0], dataset, pixels.dtype.kind == "i")
        return apply_modality_lut(pixels.astype(np.int32), dataset)
    dataset.pop("ModalityLUTSequence", None)
    return apply_modality_lut(pixels, dataset)


def _apply_voi_transform(values: np.ndarray, dataset: Any) -> np.ndarray:
    """Apply the first VOI LUT, else the first window, else the rule for any 16-bit image."""
    from pydicom.pixels import apply_voi

    if _has_lut(dataset, "VOILUTSequence"):
        is_signed = dataset.get("PixelRepresentation") or (dataset.get("RescaleIntercept") or 0) < 0
        bit_count = _normalize_lut(dataset.VOILUTSequence[0], dataset, is_signed)
        entry_count, first_value, _ = dataset.VOILUTSequence[0].LUTDescriptor
        values = np.rint(values.astype(np.float64)).clip(first_value, first_value + entry_count - 1)
        return _scale_range(apply_voi(values.astype(np.int32), dataset), 0, 2**bit_count - 1)
    if (width := _get_window_width(dataset)) > 0:
        return _apply_window(values, dataset, width)
    if dataset.get("BitsStored", 8) < 8:
        return _scale_range(values, 0, 2**dataset.BitsStored - 1)
    if values.dtype == np.uint8:
        return values
    return TO_8_BITS[RECIPE_VERSION](values)


def _apply_window(values: np.ndarray, dataset: Any, width: float) -> np.ndarray:
    from pydicom.pixels import apply_windowing

    if str(dataset.get("VOILUTFunction")).upper() not in ("SIGMOID", "LINEAR_EXACT"):
        # LINEAR subtracts 1 from the width, which suits only integer data.
        is_integer_window = width >= 1 and "BitsStored" in dataset
        dataset.VOILUTFunction = "LINEAR" if is_integer_window else "LINEAR_EXACT"
    # Float pixel data has neither element, and they only set pydicom's output range.
    dataset.setdefault("BitsStored", 16)
    dataset.setdefault("PixelRepresentation", 0)
    with np.errstate(over="ignore"):  # in a sigmoid's exponential
        black, white = apply_windowing(np.array([-np.inf, np.inf]), dataset).tolist()
        return _scale_range(apply_windowing(values, dataset), black, white)


def _apply_presentation_transform(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    """Transform the 256 gray levels, since pydicom inverts about the maximum of its input."""
    from pydicom.pixels import apply_presentation_lut

    dataset.pop("PresentationLUTSequence", None)  # it applies to presentation states and print
    if dataset.get("PresentationLUTShape") not in ("IDENTITY", "INVERSE"):
        is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        dataset.PresentationLUTShape = "INVERSE" if is_inverted else "IDENTITY"
    return apply_presentation_lut(np.arange(256, dtype=np.uint8), dataset).take(pixels)


def _apply_palette(pixels: np.ndarray, dataset: Any) -> np.ndarray:
    """Look up colors. The entries, not the descriptor, determine the bit depth."""
    from pydicom.pixels import apply_color_lut

    entry_count, first_value, _ = dataset.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count or 2**16
    for keyword in ("PixelPresentation", "AlphaPaletteColorLookupTableData"):
        dataset.pop(keyword, None)
    for channel in ("Red", "Green", "Blue"):
        if (keyword := f"{channel}PaletteColorLookupTableData") in dataset:
            entries = _read_lut_entries(dataset.get(keyword), entry_count, dataset)
            dataset.add_new(keyword, "OW", entries.tobytes())
    palette = apply_color_lut(first_value + np.arange(entry_count), dataset)[:, :3]
    palette = _scale_to_8_bits(palette, 16 if palette.max() > 255 else 8)
    return palette.take(pixels.astype(np.int32) - first_value, axis=0, mode="clip")


def _has_lut(dataset: Any, keyword: str) -> bool:
    return any(
        item.get("LUTDescriptor") and item.get("LUTData")
        for item in (dataset.get(keyword) or [])[:1]
    )


def _normalize_lut(item: Any, dataset: Any, is_signed: bool) -> int:
    """Rewrite a LUT item with 16-bit entries, and return the bit depth of its output."""
    entry_count, first_value, bit_count = item.LUTDescriptor
    entries = _read_lut_entries(item.LUTData, entry_count % 2**16 or 2**16, dataset)
    first_value = np.array(first_value).astype(np.int16 if is_signed else np.uint16).item()
    item.LUTDescriptor = [len(entries), first_value, 16]
    item.add_new("LUTData", "US", entries.tolist())
    return max(bit_count, int(entries.max()).bit_length())


def _read_lut_entries(data: Any, entry_count: int, dataset: Any) -> np.ndarray:
    """Return native uint16 entries from words in the file's byte order, or from packed bytes."""
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if dataset.original_encoding[1] else ">u2")
    words = np.ravel(data).astype("<u2")
    is_packed = len(words) == (entry_count + 1) // 2 < entry_count
    return (words.view(np.uint8) if is_packed else words)[:entry_count].astype(np.uint16)


def _scale_to_8_bits(values: np.ndarray, bit_count: int) -> np.ndarray:
    if bit_count < 8:
        return _scale_range(values, 0, 2**bit_count - 1)
    return (values >> (bit_count - 8)).astype(np.uint8)


def _scale_range(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values - float(black)) * 255 / (white - black)
    return np.nan_to_num(scaled, copy=False).round().clip(0, 255).astype(np.uint8)
