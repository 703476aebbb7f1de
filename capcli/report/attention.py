"""The attention figure of Show, Attend and Tell: the image, then one panel per word."""

import io
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from capcli.media.attention import Attention
from capcli.report.montage import build_montage

_PANEL_SIZE = 256
_LABEL_HEIGHT, _GAP, _FONT_SIZE = 34, 8, 20
_UNATTENDED_BRIGHTNESS = 0.35  # relative to the original image


def render_attention_figure(views: Sequence[Path], attention: Attention) -> tuple[bytes, list[str]]:
    """Return the figure as PNG bytes, and the words that no installed font can render."""
    panel_count = len(attention.words) + 1
    panel_size = _PANEL_SIZE if panel_count <= 36 else 160 if panel_count <= 400 else 96
    panel_size = panel_size if len(views) == 1 else 3 * panel_size // 2
    if stripe_counts := [
        layout.cells.size for layout in attention.layouts if not layout.has_positions
    ]:
        # Each stripe needs at least one pixel.
        panel_size = max(panel_size, max(stripe_counts) * math.ceil(math.sqrt(len(views))))
    image, layout = build_montage(views, attention.layouts, panel_size)
    width, height = max(image.width, panel_size // 2) + _GAP, image.height + _LABEL_HEIGHT + _GAP
    column_count = min(panel_count, math.ceil(math.sqrt(1.6 * panel_count * height / width)))
    size = (column_count * width + _GAP, math.ceil(panel_count / column_count) * height + _GAP)
    figure = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(figure)
    attention_maps = layout.to_heatmaps(attention.weights)
    panels = [
        image,
        *(
            _render_heatmap_panel(image, weights)
            if layout.is_bag
            else _render_brightness_panel(image, weights, attention.hard)
            for weights in attention_maps
        ),
    ]
    unrenderable_words = []
    for i, (word, panel) in enumerate(zip(["", *attention.words], panels, strict=True)):
        left, top = _GAP + i % column_count * width, _GAP + i // column_count * height
        figure.paste(panel, (left, top + _LABEL_HEIGHT))
        if (font := _find_font(word)) is None:
            unrenderable_words.append(word)
            word, font = f"word {i}", _find_font("")
        assert font is not None
        if (length := font.getlength(word)) > width - _GAP:
            font = font.font_variant(size=max(8, _FONT_SIZE * (width - _GAP) / length))
        draw.text((left, top + _LABEL_HEIGHT - 9), word, "black", font, anchor="ls")
    buffer, metadata = io.BytesIO(), PngImagePlugin.PngInfo()
    metadata.add_itxt("Description", " ".join(attention.words))
    figure.save(buffer, "PNG", pnginfo=metadata, compress_level=3)
    return buffer.getvalue(), unrenderable_words


def _render_heatmap_panel(image: Image.Image, weights: np.ndarray) -> Image.Image:
    """Overlay a yellow-to-red heatmap. Dimming shows poorly on a slide's bright background."""
    intensity = weights / max(weights.max(), 1e-12)
    colors = np.dstack(
        [np.full_like(intensity, 255), 220 * (1 - intensity), 0 * intensity, 220 * intensity**0.5]
    )
    heatmap = Image.fromarray(colors.astype(np.uint8)).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(heatmap.convert("RGB"), image.convert("L").convert("RGB"), heatmap)


def _render_brightness_panel(image: Image.Image, weights: np.ndarray, hard: bool) -> Image.Image:
    """Brighten attended regions and dim the rest.

    The encoder's input is the whole image resized to a square, so the grid covers the whole image.
    """
    resampling = Image.Resampling.NEAREST if hard else Image.Resampling.BICUBIC
    mask = Image.fromarray((255 * weights / weights.max()).astype(np.uint8))
    dimmed = Image.blend(Image.new("RGB", image.size), image, _UNATTENDED_BRIGHTNESS)
    bright = Image.blend(image, Image.new("RGB", image.size, "white"), 0.3)
    panel = Image.composite(bright, dimmed, mask.resize(image.size, resampling))
    if hard:
        row, column = divmod(int(weights.argmax()), weights.shape[1])
        cell_size = np.array(image.size) / weights.shape[::-1]
        corners = [*(cell_size * (column, row)), *(cell_size * (column + 1, row + 1))]
        ImageDraw.Draw(panel).rectangle(corners, outline="#ffd400", width=2)
    return panel


@cache
def _find_font(word: str) -> ImageFont.FreeTypeFont | None:
    for path in _list_font_files():
        try:
            if all(map(font_manager.get_font(path).get_char_index, map(ord, word))):
                return ImageFont.truetype(path, _FONT_SIZE)
        except OSError, RuntimeError:  # a font that FreeType cannot scale or open
            continue
    return None


@cache
def _list_font_files() -> list[str]:
    """List matplotlib's bundled font, then system fonts, with regular sans-serif faces first."""

    def get_sort_key(path: str) -> tuple[bool, bool, str]:
        name = path.lower()
        return (
            any(style in name for style in ("bold", "italic", "oblique", "mono")),
            "sans" not in name,
            name,
        )

    system_fonts = [
        path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()
    ]
    return [str(font_manager.findfont("DejaVu Sans")), *sorted(system_fonts, key=get_sort_key)]
