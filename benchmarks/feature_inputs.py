"""A table for each kind of input, made from Flickr8k's records."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from timing import BENCHMARK_DIRECTORY

from capcli.dataset.records import Record

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
from medical import write_dicom, write_slide

BAG_SHAPE = 2000, 512
IMAGES_PER_SLIDE = 10


def write_inputs(directory: Path, records: Sequence[Record]) -> None:
    directory.mkdir()
    generator = np.random.default_rng(0)
    pairs = [(record.image, text) for record in records for text in record.captions]
    questions = [
        (image, *text.rstrip(" .").rsplit(" ", 1)) for image, text in pairs if " " in text[:-2]
    ]
    tables = {
        "captions": [("image", "caption"), *pairs],
        "questions": [("image", "question", "answer"), *questions],
    } | {name: [("image", "report")] for name in ("views", "bags", "slides")}
    for index, record in enumerate(records):
        report = " ".join(record.captions)
        with Image.open(record.image) as image:
            grey = np.asarray(image.convert("L").resize((512, 512)), np.int16)
        scan = write_dicom(directory / f"{index}.dcm", 4 * grey)
        tables["views"].append((f"{record.image};{scan}", report))
        np.save(directory / f"{index}.npy", generator.standard_normal(BAG_SHAPE, np.float32))
        tables["bags"].append((f"{index}.npy", report))
        if index % IMAGES_PER_SLIDE == 0:
            tissue = {(448, 448, 2688, 1344): (200, 60 + index % 100, 170)}  # 10 tiles at 20x
            tables["slides"].append((write_slide(directory / f"{index}.svs", tissue), report))
    for name, rows in tables.items():
        with (directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
