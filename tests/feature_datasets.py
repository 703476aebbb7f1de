"""Datasets of precomputed features, which train quickly because they need no encoder."""

from pathlib import Path

import numpy as np
from scenes import write_table

import capcli

_FEATURE_WIDTH = 16


def preprocess_features(name, training, validation, patients=None, **options):
    """Create a dataset in the working directory from (class index, text) pairs."""
    directory = Path(f"{name}-files")
    directory.mkdir()
    generator = np.random.default_rng(list(name.encode()))
    examples = [(*pair, "train") for pair in training] + [(*pair, "val") for pair in validation]
    rows = [("features", "caption", "split", "patient")]
    for index, (class_index, text, split) in enumerate(examples):
        features = generator.normal(size=(2, _FEATURE_WIDTH))
        features[:, class_index] += 12
        np.save(directory / f"scan{index}.npy", features)
        rows.append((f"scan{index}.npy", text, split, (patients or {}).get(index, f"MRN{index}")))
    table = write_table(directory / "table.csv", rows)
    return capcli.preprocess("custom", table, name=name, group_by="patient", **options)


def cycle_texts(texts, count):
    """Return `count` (class index, text) pairs, with one class for each of `texts`."""
    return [(index % len(texts), texts[index % len(texts)]) for index in range(count)]
