"""Synthetic scenes with known captions: one colored shape in one corner."""

import csv
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

ENCODER = "resnet18.a1_in1k"
COLORS = ("red", "green", "blue", "orange")
SHAPES = ("circle", "square")


class Scene(NamedTuple):
    name: str
    caption: str
    bottom: int  # 1 if the shape is in the bottom half, else 0
    right: int  # 1 if the shape is in the right half, else 0


def render_scenes(directory, count, seed=0):
    """Write `count` landscape images and `captions.csv` to `directory`, and return the scenes."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, scenes = random.Random(seed), []
    for index in range(count):
        color, shape = rng.choice(COLORS), rng.choice(SHAPES)
        scene = Scene(f"{seed}-{index}.png", f"a {color} {shape}", index % 2, index // 2 % 2)
        image = Image.new("RGB", (160, 120), (rng.randrange(200, 256),) * 3)
        left = 100 * scene.right + rng.randrange(4, 16)
        top = 75 * scene.bottom + rng.randrange(3, 12)
        canvas = ImageDraw.Draw(image)
        (canvas.ellipse if shape == "circle" else canvas.rectangle)(
            (left, top, left + 40, top + 30), color
        )
        image.putpixel((80, 60), (index % 256, index // 256, seed))  # makes each file unique
        image.save(directory / scene.name)
        scenes.append(scene)
    write_table(
        directory / "captions.csv", [("image", "caption"), *(scene[:2] for scene in scenes)]
    )
    return scenes


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path
