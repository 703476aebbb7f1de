"""Builds cases of one to three UCM images, whose text names each one's class in order, and trains.

    python examples/ucm_cases.py UCM_DIR [drawn]

With `drawn`, the images are split at random, and not as in UCM-Captions.
"""

import csv
import random
import sys
from pathlib import Path

import capcli
from capcli.annotations import read_records
from capcli.annotations.source import Source
from capcli.cli.console import ConsoleReporter

# UCM numbers its images by class, a hundred each.
CLASSES = """farmland airplane baseball beach buildings chaparral dense forest freeway golf harbor
intersection medium mobile overpass parking river runway sparse tanks tennis""".split()  # noqa: SIM905
CASES = {"train": 6000, "val": 300, "test": 500}

directory, *is_random = sys.argv[1:] or sys.exit(__doc__)
records = read_records("karpathy", Source(path=Path(directory, "dataset.json")))
generator, cases, splits = random.Random(0), {}, [record.split for record in records]
if is_random:
    generator.shuffle(splits)
for split, count in CASES.items():
    images = [record.image for record, item in zip(records, splits, strict=True) if item == split]
    for _ in range(count):
        views = tuple(generator.sample(images, generator.randint(1, 3)))
        cases[views] = split, " then ".join(CLASSES[(int(v.stem) - 1) // 100] for v in views)
with Path("ucm-cases.csv").open("w", newline="") as file:
    rows = [(";".join(map(str, views)), *rest) for views, rest in cases.items()]
    csv.writer(file).writerows([("images", "split", "caption"), *rows])

name = "ucm-drawn-cases" if is_random else "ucm-cases"
capcli.preprocess("custom", "ucm-cases.csv", name=name, reporter=ConsoleReporter())
run = capcli.train(name, reporter=ConsoleReporter())
test_cases = {views: text for views, (split, text) in cases.items() if split == "test"}
predictions = capcli.Captioner.load(run.model).stream(test_cases, attention=True)
exact, attends_correctly = [], []
for (views, text), prediction in zip(test_cases.items(), predictions, strict=True):
    exact.append(prediction.best.text == text)
    weights = [item.sum((1, 2))[::2] for item in prediction.best.attention.views]  # by class word
    if len(views) > 1:
        attends_correctly += [
            max(by_view) == by_view[i]
            for i, by_view in enumerate(zip(*weights, strict=True))
            if i < len(views)
        ]
print(f"Exactly right: {sum(exact)} of {len(exact)} cases")
print(
    f"Attention mostly on its own view: {sum(attends_correctly)} of {len(attends_correctly)} words"
)
