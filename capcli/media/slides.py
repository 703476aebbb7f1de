"""Whole-slide reading with OpenSlide: tissue detection and tile rendering."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from capcli.errors import ImageError, check_extra, summarize_error
from capcli.media.attention import Box
from capcli.media.file_checks import check_is_file
from capcli.media.slide_formats import is_slide

_OVERVIEW_SIZE = 2048
_BLOCK_SIZE = 2048  # maximum side length of one read, in pixels
_MIN_TISSUE_CHROMA = 15  # of 255; glass and a scanner's borders are gray
_MIN_TISSUE_FRACTION = 0.25  # of a tile
_MICRONS_PER_PIXEL_AT_1X = 10
_MIN_MICRONS_PER_PIXEL, _MAX_MICRONS_PER_PIXEL = 0.05, 20  # excludes a default of 72 or 300 dpi
_MAGNIFICATION_TOLERANCE = 0.05
_MICRONS_PER_OME_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}


class Slide:
    """An open slide. Coordinates are level-0 pixels. The label and macro images are never read."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file, self.path = file, path
        width, height = file.dimensions
        self.box: Box = (0, 0, width, height)

    @cached_property
    def magnification(self) -> float | None:
        """The magnification of level 0, from microns per pixel where stated: 0.5 is 20x.

        The nominal value is kept if it agrees within 5%, which avoids resampling the tiles.
        """
        nominal = self.nominal_magnification
        microns = _parse_ome_pixel_size(self._file.properties.get("openslide.comment", ""))
        measured = _to_magnification(microns or self._get_number("mpp-x"))
        if measured and not math.isclose(measured, nominal or 0, rel_tol=_MAGNIFICATION_TOLERANCE):
            return measured
        return nominal

    @property
    def nominal_magnification(self) -> float | None:
        """OpenSlide's objective power, or else the one that its pixel size implies."""
        return self._get_number("objective-power") or _to_magnification(self._get_number("mpp-x"))

    @property
    def quick_hash(self) -> str:
        """OpenSlide's hash of the slide's metadata and coarsest level."""
        return self._file.properties.get("openslide.quickhash-1", "")

    @cached_property
    def overview(self) -> Image.Image:
        return self.render_region(self.box, _OVERVIEW_SIZE)

    def compute_tile_span(self, tile_size: int, magnification: float) -> int:
        """Return the side length, in level-0 pixels, of a `tile_size` tile at `magnification`.

        A slide of unknown magnification is tiled without rescaling.
        """
        return max(1, round(tile_size * (self.magnification or magnification) / magnification))

    def find_tissue_tiles(self, span: int) -> np.ndarray:
        """Return the top-left (x, y) of the tiles that contain tissue: (N, 2), in row-major order.

        Raises:
            ImageError: The slide has no stained tissue.
        """
        pixels = np.asarray(self.overview)
        tissue_mask = Image.fromarray((np.ptp(pixels, 2) >= _MIN_TISSUE_CHROMA).astype(np.float32))
        tile_counts = [math.ceil(side / span) for side in self.box[2:]]
        # A tile that is larger than the slide is measured on the slide's part only.
        spans = np.minimum(span, self.box[2:])
        right, bottom = (spans * tile_counts * tissue_mask.width / self.box[2]).tolist()
        padded = tissue_mask.crop((0, 0, math.ceil(right), math.ceil(bottom)))
        tissue_fractions = np.asarray(
            padded.resize(tile_counts, Image.Resampling.BOX, (0, 0, right, bottom))
        )
        tissue_fractions = tissue_fractions * (spans / span).prod()
        if not tissue_fractions.any():
            raise ImageError(self.path, "no stained tissue was found on this slide")
        # Lower the threshold for a tiny biopsy, so that its tiles with the most tissue are kept.
        return (
            np.argwhere(tissue_fractions >= min(_MIN_TISSUE_FRACTION, tissue_fractions.max() / 2))[
                :, ::-1
            ]
            * span
        )

    def render_region(self, box: Box, size: int) -> Image.Image:
        """Render `box` with `size` pixels on its longer side, in bounded memory."""
        left, top, right, bottom = box
        scale = max(right - left, bottom - top) / size
        # Scanners' levels are slightly coarser than their nominal factors.
        level = self._file.get_best_level_for_downsample(1.01 * scale)
        factor = self._file.level_downsamples[level]
        width, height = (max(1, round(side / scale)) for side in (right - left, bottom - top))
        image = Image.new("RGB", (width, height), "white")
        block_size = max(1, int(_BLOCK_SIZE * factor / scale))
        for y in range(0, height, block_size):
            for x in range(0, width, block_size):
                output_size = min(block_size, width - x), min(block_size, height - y)
                corner = round(left + x * scale), round(top + y * scale)
                if corner[0] >= self.box[2] or corner[1] >= self.box[3]:
                    continue
                read_size = [max(1, round(side * scale / factor)) for side in output_size]
                with _translate_openslide_errors(self.path):
                    region = self._file.read_region(corner, level, read_size)
                region = region.resize(output_size, Image.Resampling.BICUBIC, reducing_gap=2)
                image.paste(region, (x, y), region)  # unscanned areas are transparent
        return image

    def _get_number(self, name: str) -> float:
        return float(self._file.properties.get(f"openslide.{name}") or 0)


@contextmanager
def open_slide(path: Path) -> Iterator[Slide]:
    check_is_file(path)
    check_extra("medical", "openslide", path)
    if not is_slide(path):
        raise ImageError(path, "not a whole slide, which this model reads")
    import openslide

    with _translate_openslide_errors(path):
        file = openslide.OpenSlide(path)
    with file:
        yield Slide(file, path)


def _to_magnification(microns_per_pixel: float) -> float | None:
    if _MIN_MICRONS_PER_PIXEL < microns_per_pixel < _MAX_MICRONS_PER_PIXEL:
        return _MICRONS_PER_PIXEL_AT_1X / microns_per_pixel
    return None


def _parse_ome_pixel_size(description: str) -> float:
    """Return the first image's PhysicalSizeX in microns, or 0 if `description` has none."""
    with suppress(ElementTree.ParseError, KeyError, ValueError):
        pixels = ElementTree.fromstring(description).find("{*}Image/{*}Pixels")
        if pixels is not None:
            unit = pixels.get("PhysicalSizeXUnit", "µm")
            return float(pixels.attrib["PhysicalSizeX"]) * _MICRONS_PER_OME_UNIT[unit]
    return 0


@contextmanager
def _translate_openslide_errors(path: Path) -> Iterator[None]:
    from openslide import OpenSlideError

    try:
        yield
    except OpenSlideError as error:
        raise ImageError(
            path, f"OpenSlide cannot read it: {summarize_error(error)[:-1]}"
        ) from error
