"""Trains on 16 of UCM's 21 classes, then warm-starts on all of them, beside a fresh run.

python examples/ucm_late_classes.py UCM_DIR
"""

import json
import sys
from pathlib import Path

import capcli
from capcli.cli.console import ConsoleReporter

(directory,) = map(Path, sys.argv[1:] or sys.exit(__doc__))
entries = json.loads((directory / "dataset.json").read_bytes())["images"]
# UCM numbers its images by class, a hundred each.
early = [entry for entry in entries if (int(Path(entry["filename"]).stem) - 1) // 100 % 4 != 3]
Path("ucm-early.json").write_text(json.dumps({"images": early}))

options = {"reporter": ConsoleReporter()}
capcli.preprocess("karpathy", "ucm-early.json", images=directory, name="ucm-early", **options)
capcli.preprocess("karpathy", directory / "dataset.json", name="ucm", **options)
capcli.train("ucm-early", name="early", **options)
for name, start in (("fresh", None), ("continued", "early")):
    run = capcli.train("ucm", name=name, start_from=start, **options)
    scores = capcli.evaluate("ucm", model=name).scores
    print(f"{name}: {run.train_seconds:.0f} s, test CIDEr-D {scores['CIDEr-D']:.1f}")
