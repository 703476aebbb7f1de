"""Trains starter-small on Flickr8k's training split, and saves it in float16.

python examples/make_starter_small.py DATA_DIR capcli/starter-small.safetensors
"""

import sys
from dataclasses import replace
from pathlib import Path

import capcli
from capcli.cli.console import ConsoleReporter
from capcli.models.model_file import Model
from capcli.workspace.layout import Workspace

TERMS = (
    "starter-small: non-commercial research only, as for its training data, Flickr8k "
    "(Hodosh, Young and Hockenmaier, JAIR 47, 2013)."
)
PHASES = {
    "soft": {"objective": "xe"},
    "scst": {"start_from": "soft", "objective": "scst", "lr": 4e-4},
}

data, output = sys.argv[1:] or sys.exit(__doc__)
shared = {"reporter": ConsoleReporter()}
capcli.preprocess("flickr8k", data, **shared)
for name, options in PHASES.items():
    has_started = Workspace().get_run(name).config_path.exists()
    run = capcli.train("flickr8k", name=name, resume=has_started, **options, **shared)
model = Model.load(run.model)
model.decoder.half()
replace(model, header=model.header.model_copy(update={"terms": (TERMS,)})).save(Path(output))
print(capcli.evaluate("flickr8k", model=output, **shared).scores)
