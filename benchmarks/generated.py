"""A dataset of any size with random features and captions, in the default encoder's shape."""

import hashlib
import itertools
import string
from pathlib import Path

import numpy as np

from capcli.config.recipe import EncoderChoice, Recipe
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.records import Record, View
from capcli.features.store.features import FeatureSet
from capcli.media.bags import Features
from capcli.text.vocabulary import WordVocabulary
from capcli.workspace.layout import Workspace

RECIPE = Recipe(
    choice=EncoderChoice(encoder="generated"),
    weights_hash="none",
    layer="last",
    image_size=224,
    interpolation="bicubic",
    mean=(0, 0, 0),
    std=(1, 1, 1),
    grid=7,
    width=2048,
    precision="fp32",
)


def generate_dataset(
    workspace: Workspace, name: str, training: int, holdout_count: int, words: int
) -> None:
    """Generate five captions per image, with Zipfian words and Flickr8k's lengths (11 +- 4)."""
    generator = np.random.default_rng(0)
    spellings = itertools.product(string.ascii_lowercase, repeat=3)
    tokens = ["x" + "".join(letters) for letters in itertools.islice(spellings, words)]
    splits = ["val"] * holdout_count + ["test"] * holdout_count + ["train"] * training
    lengths = generator.gamma(8, 11 / 8, 5 * len(splits)).round().clip(3, 36).astype(int)
    frequencies = 1 / np.arange(1, words + 1)
    token_ids = iter(
        generator.choice(words, lengths.sum(), p=frequencies / frequencies.sum()).tolist()
    )
    captions = (" ".join(tokens[next(token_ids)] for _ in range(length)) for length in lengths)
    records = [
        Record(
            index,
            (View(Path(f"{index}.jpg"), hashlib.sha256(str(index).encode()).hexdigest()),),
            split,
            tuple(itertools.islice(captions, 5)),
        )
        for index, split in enumerate(splits)
    ]
    grids = itertools.cycle(generator.random((101, *RECIPE.shape), np.float32).astype(np.float16))
    features = FeatureSet(workspace.store, RECIPE)
    with features.open_writer() as add:
        for record in records:
            if record.key not in features:
                add(record.key, Features(next(grids)))
    dataset = Dataset.create(name, records, WordVocabulary(tokens=tuple(tokens)), (RECIPE,))
    dataset.save(workspace.get_dataset_path(name))
