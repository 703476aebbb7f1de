"""Measure the recall and the false positives of duplicate detection.

python benchmarks/duplicates.py IMAGE_DIRECTORY ...
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from capcli.dataset.duplicates import DECODE_SIZE, compute_perceptual_hash, label_connected_records
from capcli.dataset.records import Record, View
from capcli.media.images import decode_image
from capcli.media.views import find_sources

TRANSFORMS = {  # scale, JPEG quality
    "Saved again": (1, 75),
    "Quality 30": (1, 30),
    "Half size": (1 / 2, 75),
    "A third": (1 / 3, 75),
}


def create_record(data: bytes) -> Record:
    phash = compute_perceptual_hash(decode_image(data, "", DECODE_SIZE))
    return Record(0, (View(Path(), phash=phash),), None)


def resave_image(path: Path, scale: float, quality: int) -> bytes:
    image, buffer = Image.open(path).convert("RGB"), io.BytesIO()
    image.resize([round(side * scale) for side in image.size]).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


if __name__ == "__main__":
    directories = sys.argv[1:] or sys.exit(__doc__)
    print(f"| Directory | Images | Joined to another | {' | '.join(TRANSFORMS)} |")
    for directory in map(Path, directories):
        paths = list(find_sources(directory))
        originals = [create_record(path.read_bytes()) for path in paths]
        cells = [
            directory.name,
            f"{len(paths):,}",
            str(len(paths) - len(set(label_connected_records(originals)))),
        ]
        for transform in TRANSFORMS.values():
            labels = label_connected_records(
                originals + [create_record(resave_image(path, *transform)) for path in paths]
            )
            cells.append(f"{np.mean(labels[: len(paths)] == labels[len(paths) :]):.1%}")
        print(f"| {' | '.join(cells)} |", flush=True)
    generator = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        records = [
            Record(0, (View(Path(), phash=generator.bytes(104)),), None) for _ in range(count)
        ]
        start_time = time.perf_counter()
        label_connected_records(records)
        print(f"Linking {count:,} random hashes: {time.perf_counter() - start_time:.2f} s")
