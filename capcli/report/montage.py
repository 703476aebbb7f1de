"""A montage of a case's views, with the cell layout that maps attention weights onto it."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from capcli.dataset.records import ImageBytes, View
from capcli.media.attention import NO_TILE, Layout
from capcli.media.feature_files import is_feature_file
from capcli.media.images import decode_image, fit_within
from capcli.media.slides import open_slide
from capcli.media.view_keys import read_verified_bytes, verify_slide
from capcli.media.views import detect_input_type

# Placeholder colors for feature files, which have no pixels.
_BACKGROUND_COLOR, _TILE_COLOR = (240, 240, 240), (190, 190, 190)
_MAX_CELLS_PER_SIDE = 128
_MAX_ASPECT_RATIO = 8  # a narrower image is stretched, so that it stays visible
_STRIP_ASPECT_RATIO = 3
_STRIP_LABEL = "feature rows (no coordinates)"

ViewSource = Path | View | ImageBytes  # a `View` is checked against its key


class Montage(NamedTuple):
    image: Image.Image
    layout: Layout  # covers the whole montage


def build_montage(paths: Sequence[ViewSource], layouts: Sequence[Layout], size: int) -> Montage:
    """Tile the views in row-major order, with `size` pixels on the montage's longer side.

    `layouts` has one entry per view, or is empty if there is no attention.
    """
    layouts = [_add_label_band(layout) for layout in layouts] or [Layout.from_grid(1)] * len(paths)
    column_count = math.ceil(math.sqrt(len(paths)))
    row_count = math.ceil(len(paths) / column_count)
    images = [
        _render_view(path, layout, size // column_count)
        for path, layout in zip(paths, layouts, strict=True)
    ]
    aspect_ratio = median(image.width / image.height for image in images)
    aspect_ratio = min(max(aspect_ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    scale = size / max(column_count * aspect_ratio, row_count)
    width, height = max(1, round(scale * aspect_ratio)), max(1, round(scale))
    shape = np.max([_get_rendered_shape(layout, column_count) for layout in layouts], 0).tolist()
    canvas = Image.new("RGB", (column_count * width, row_count * height), "white")
    cells = np.full((row_count, shape[0], column_count, shape[1]), NO_TILE)
    for index, (image, layout) in enumerate(zip(images, layouts, strict=True)):
        row, column = divmod(index, column_count)
        canvas.paste(image.resize((width, height)), (column * width, row * height))
        cells[row, :, column] = _resize_cells(layout.cells, shape)
    return Montage(canvas, Layout(cells.reshape(row_count * shape[0], -1), layouts[0].is_bag))


def _add_label_band(layout: Layout) -> Layout:
    """Reserve the bottom third of a bag with no coordinates for a label."""
    if layout.has_positions:
        return layout
    cells = np.vstack([layout.cells, layout.cells, np.full_like(layout.cells, NO_TILE)])
    return layout._replace(cells=cells)


def _get_rendered_shape(layout: Layout, column_count: int) -> np.ndarray:
    max_cells = _MAX_CELLS_PER_SIDE // column_count if layout.has_positions else None
    return np.clip(layout.cells.shape, 1, max_cells)


def _render_view(source: ViewSource, layout: Layout, size: int) -> Image.Image:
    if isinstance(source, ImageBytes):
        return _decode_thumbnail(source, size)
    view = source if isinstance(source, View) else View(source)
    if not layout.has_positions:
        return _render_strip(size)
    if is_feature_file(view.path):
        shape = np.ceil(size * np.array(layout.cells.shape) / max(layout.cells.shape)).astype(int)
        is_tile = _resize_cells(layout.cells, shape)[..., None] != NO_TILE
        return Image.fromarray(np.where(is_tile, _TILE_COLOR, _BACKGROUND_COLOR).astype(np.uint8))
    if detect_input_type(view.path) == "slides":
        with open_slide(view.path) as slide:
            verify_slide(view, slide)
            return slide.render_region(layout.box or slide.box, size)
    return _decode_thumbnail(ImageBytes(read_verified_bytes(view), str(view.path)), size)


def _render_strip(width: int) -> Image.Image:
    """Draw the labeled background on which each row of a bag is one vertical stripe."""
    height = max(1, width // _STRIP_ASPECT_RATIO)
    strip = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(strip), ImageFont.load_default(max(1, width // 18))
    draw.rectangle((0, 0, width, 2 * height // 3), _BACKGROUND_COLOR)
    draw.text((width / 2, 5 * height / 6), _STRIP_LABEL, "black", font, anchor="mm")
    return strip


def _decode_thumbnail(file: ImageBytes, size: int) -> Image.Image:
    """Decode and downscale, since a case's full-size images may not fit in memory together."""
    return fit_within(decode_image(file.data, file.name, size), 2 * size)


def _resize_cells(cells: np.ndarray, shape: list[int]) -> np.ndarray:
    rows, columns = (
        np.arange(new_size) * old_size // new_size
        for old_size, new_size in zip(cells.shape, shape, strict=True)
    )
    return cells[rows[:, None], columns]
