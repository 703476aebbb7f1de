"""Compares tokens, scores and time with pycocoevalcap 1.2, which needs Java.

    python benchmarks/scoring.py REFERENCES [PREDICTIONS]

With no predictions, each image's first caption is scored against its others.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from capcli.annotations.datasets.custom import read_custom_rows
from capcli.annotations.source import Source
from capcli.config.task import CAPTIONS
from capcli.evaluation.alignment import align_predictions
from capcli.evaluation.files import read_predictions
from capcli.evaluation.items import gather_caption_items
from capcli.progress import SILENT
from capcli.text.treebank import tokenize_treebank

ROUNDS = 3
PEER = """
import json, sys, time
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
def tokens(path):
    by_image = {}
    for entry in json.load(open(path)):
        by_image.setdefault(entry["image_id"], []).append(entry)
    return PTBTokenizer().tokenize(by_image)
given = tokens(sys.argv[2]), tokens(sys.argv[1])
started = time.perf_counter()
values = Bleu(4).compute_score(*given, verbose=0)[0]
values += [Rouge().compute_score(*given)[0], Cider().compute_score(*given)[0]]
print(json.dumps({"values": values, "score_seconds": time.perf_counter() - started}))
"""


def time_command(*arguments: object) -> tuple[dict, float, float]:
    """Return the result, and the median seconds of the whole command and of its scoring."""
    whole, scoring = [], []
    for _ in range(ROUNDS):
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, check=True
        )
        whole.append(time.perf_counter() - start_time)
        result = json.loads(process.stdout)
        scoring.append(result["score_seconds"])
    return result, median(whole), median(scoring)


def main(references_file: str, predictions_file: str | None = None) -> None:
    items = gather_caption_items(read_custom_rows(Source(path=Path(references_file))))
    texts = [text for item in items for text in item.captions]
    expected = PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]
    equal_count = sum(
        tokenize_treebank(a) == b.split() for a, b in zip(texts, expected, strict=True)
    )
    print(f"Equal tokens on {equal_count:,} of {len(texts):,} captions")

    if predictions_file:
        rows = read_predictions(predictions_file, CAPTIONS, SILENT)
        captions = align_predictions(
            rows, items, CAPTIONS, predictions_file, allow_missing=True, allow_extra=True
        )
    else:
        captions = {i: item.captions[0] for i, item in enumerate(items) if item.captions[1:]}
        items = [replace(item, captions=item.captions[1:]) for item in items]
    references = [(i, text) for i in captions for text in items[i].captions]
    with tempfile.TemporaryDirectory() as directory:
        files = Path(directory, "predictions.json"), Path(directory, "references.json")
        for file, entries in zip(files, (captions.items(), references), strict=True):
            file.write_text(json.dumps([{"image_id": i, "caption": text} for i, text in entries]))
        baseline_result, peer_total, peer_scoring = time_command("-c", PEER, *files)
        options = "--predictions", files[0], "--references", files[1], "--json"
        capcli_result, capcli_total, capcli_scoring = time_command(
            "-m", "capcli", "evaluate", *options
        )

    print(f"{len(captions):,} images\n{'':14}{'capcli':>10}{'peer':>10}")
    for (name, value), other in zip(
        capcli_result["scores"].items(), baseline_result["values"], strict=True
    ):
        print(f"{name:14}{value:10.4f}{100 * other:10.4f}")
    # capcli's scoring time includes tokenizing; the peer's does not.
    for name, capcli_seconds, other in (
        ("command, s", capcli_total, peer_total),
        ("scoring, s", capcli_scoring, peer_scoring),
    ):
        print(f"{name:14}{capcli_seconds:10.2f}{other:10.2f}  {other / capcli_seconds:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
