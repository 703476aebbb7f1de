"""How often reports name the same cancer type and grade as their references, by keywords.

    python examples/report_agreement.py DATASET RUN

A reference that names none is left out. Of several, the first counts.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import capcli
from capcli.dataset.dataset_file import Dataset
from capcli.workspace.layout import Workspace

TYPES = {
    "squamous": "squamous|keratin",
    "breast": "ductal|lobular|nottingham|bloom|breast",
    "prostate": "gleason|prostat",
    "kidney": "fuhrman|furhman|renal|clear cell|chromophobe",
    "glioma": "glioma|glioblastoma|astrocyt|oligodendro",
    "urothelial": "urothelial|transitional",
    "sarcoma": "sarcoma",
    "liver": "hepatocellular|edmondson",
    "melanoma": "melanoma",
    "adenocarcinoma": "adenocarcinoma",
}
GRADES = {
    "low": r"well[- ]differentiated|low[- ]grade|grade:? (1|i)\b|\bg1\b",
    "middle": r"moderately[- ]differentiated|intermediate[- ]grade|grade:? (2|ii)\b|\bg2\b",
    "high": r"(poorly[- ]|un)differentiated|high[- ]grade|grade:? ([34]|iii|iv)\b|\bg[34]\b",
}


def find_label(text: str, patterns: dict[str, str]) -> str | None:
    matches = {name: re.search(pattern, text, re.IGNORECASE) for name, pattern in patterns.items()}
    return min(filter(matches.get, matches), key=lambda name: matches[name].start(), default=None)


dataset, run = sys.argv[1:] or sys.exit(__doc__)
with tempfile.TemporaryDirectory() as directory:
    result = capcli.evaluate(dataset, model=run, output=Path(directory, "out.json"))
    written = {
        r["image_id"]: r["caption"] for r in json.loads(Path(directory, "out.json").read_text())
    }
records = Dataset.load(Workspace().get_dataset_path(dataset)).get_split("test")
for label, patterns in (("type", TYPES), ("grade", GRADES)):
    labels = {r.id: name for r in records if (name := find_label(r.captions[0], patterns))}
    correct_count = sum(
        find_label(written[image_id], patterns) == name for image_id, name in labels.items()
    )
    blind = sum(find_label(result.blind.text, patterns) == name for name in labels.values())
    commonest = max(map(list(labels.values()).count, patterns))
    fractions = [f"{count / len(labels):.0%}" for count in (correct_count, blind, commonest)]
    print(
        f"{label}, of {len(labels)}: model {fractions[0]}, blind {fractions[1]}, "
        f"majority class {fractions[2]}"
    )
