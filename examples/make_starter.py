"""Trains the starter's adapters on a table's training split, and saves them in float16.

python examples/make_starter.py CAPTIONS.csv capcli/starter.safetensors

The table has the columns image, split and caption.
"""

import csv
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import capcli
from capcli.cli.console import ConsoleReporter
from capcli.config.recipe import STARTER_BASE
from capcli.models.model_file import Model
from capcli.workspace.layout import Workspace

DATASET = "starter-photos"  # a name that a user's own dataset is unlikely to have
TERMS = (
    "starter: adapters for SmolVLM-256M-Instruct (Apache-2.0), trained on COCO's captions "
    "(CC BY 4.0; Lin et al. 2014; Chen et al. 2015)."
)
PHASES = {
    "starter-xe": {"start_from": STARTER_BASE, "epochs": 2, "lr": 8e-4},
    "starter-scst": {"start_from": "starter-xe", "objective": "scst", "epochs": 2, "lr": 2e-4},
}


def format_sentence(caption: str) -> str:
    """COCO's writers differ in their capitals and full stops, and the model would copy that."""
    text = " ".join(caption.split()).rstrip(" .")
    text = text.lower() if text.isupper() else text
    return f"{text[0].upper()}{text[1:]}."


table, output = map(Path, sys.argv[1:] or sys.exit(__doc__))
shared = {"reporter": ConsoleReporter()}
with (
    tempfile.TemporaryDirectory() as directory,
    table.open(newline="", encoding="utf-8") as input_file,
):
    rows = [
        (r["image"], r["split"], format_sentence(r["caption"])) for r in csv.DictReader(input_file)
    ]
    tidied = Path(directory, "captions.csv")
    with tidied.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "split", "caption"), *rows])
    capcli.preprocess(
        "custom", tidied, images=table.parent, name=DATASET, encoder=STARTER_BASE, **shared
    )
for name, options in PHASES.items():
    has_started = Workspace().get_run(name).config_path.exists()
    run = capcli.train(DATASET, name=name, resume=has_started, **options, **shared)
model = Model.load(run.model)
model.decoder.half()
replace(model, header=model.header.model_copy(update={"terms": (TERMS,)})).save(output)
print(capcli.evaluate(DATASET, model=output, split="val", **shared).scores)
