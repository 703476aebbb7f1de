"""Synthetic captioned scenes, for running the pipeline without a dataset."""

import csv
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

from capcli.outputs.overwrite_guard import Outputs

_IMAGE_SIZE = 224
_COLORS = ("red", "green", "blue", "orange", "purple")
_SIDE_COUNTS = {"circle": 48, "square": 4, "triangle": 3}
_CAPTION_TEMPLATES = (
    "a {0} {1} and a {2} {3} on {4}",
    "a {2} {3} and a {0} {1} on {4}",
    "a {0} {1} next to a {2} {3} on {4}",
)
_BACKGROUND_COLORS = {"sand": (235, 215, 170), "snow": (245, 248, 255), "stone": (150, 150, 150)}


def generate_scenes(directory: Path, count: int, outputs: Outputs) -> Path:
    """Render `count` images of two shapes each, and return the path of their caption table."""
    generator, rows = random.Random(0), [("image", "caption")]
    for index in range(count):
        background = generator.choice(list(_BACKGROUND_COLORS))
        image, words = (
            Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), _BACKGROUND_COLORS[background]),
            [],
        )
        quadrants = generator.sample(range(4), 2)
        for quadrant, color in zip(quadrants, sorted(generator.sample(_COLORS, 2)), strict=True):
            shape = generator.choice(list(_SIDE_COUNTS))
            x, y = (
                _IMAGE_SIZE * (0.25 + half / 2) + generator.uniform(-12, 12)
                for half in divmod(quadrant, 2)
            )
            circle = x, y, generator.uniform(32, 44)
            ImageDraw.Draw(image).regular_polygon(circle, _SIDE_COUNTS[shape], fill=color)
            words += [color, shape]
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        outputs.write(directory / f"{index:03}.png", buffer.getvalue())
        rows += [
            (f"{index:03}.png", text.format(*words, background)) for text in _CAPTION_TEMPLATES
        ]
    table_path, text = directory / "captions.csv", io.StringIO()
    csv.writer(text).writerows(rows)
    outputs.write(table_path, text.getvalue())
    return table_path
