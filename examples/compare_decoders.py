"""Trains each decoder on Flickr8k, and prints the table of docs/training.md.

    python examples/compare_decoders.py DATA_DIR [ROW ...]

A row is named by its run. Runs that have finished are scored and not trained again.
"""

import sys

import capcli
from capcli.cli.console import ConsoleReporter
from capcli.errors import format_flag
from capcli.workspace.layout import Workspace

ROWS = {
    "show-and-tell": {"decoder": "show-and-tell"},
    "soft": {"decoder": "soft"},
    "hard": {"decoder": "hard"},
    "seq2seq": {"decoder": "seq2seq"},
    "transformer": {"decoder": "transformer"},
    "gru-2": {"cell": "gru", "layers": 2},
    "rnn": {"cell": "rnn"},
    "paper-show-and-tell": {"preset": "show-and-tell"},
    "paper-soft": {"preset": "show-attend-tell", "epochs": 5},
    "paper-hard": {
        "preset": "show-attend-tell",
        "decoder": "hard",
        "doubly_stochastic": 0,
        "location_dropout": 0.5,
    },
}
# Xu et al. 2015, Flickr8k, without the brevity penalty.
PUBLISHED = {"paper-soft": "67.0 / 44.8 / 29.9 / 19.5", "paper-hard": "67.0 / 45.7 / 31.4 / 21.3"}
HEADER = ["Options", "Parameters", "Training seconds", "CIDEr-D (95% interval)"]
HEADER += ["BLEU-1 / 2 / 3 / 4", "Without brevity penalty", "The paper"]


def build_table_row(name: str) -> list[str]:
    options, reporter = ROWS[name], ConsoleReporter()
    has_started = Workspace().get_run(name).config_path.exists()
    run = capcli.train(
        "flickr8k", name=name, resume=has_started, objective="xe", reporter=reporter, **options
    )
    result = capcli.evaluate("flickr8k", model=name, metrics=["bleu", "bleu-nobp", "cider"])
    low, high = result.intervals["CIDEr-D"]
    bleu, unpenalised = (
        " / ".join(f"{result.scores[f'BLEU-{n}{ending}']:.1f}" for n in range(1, 5))
        for ending in ("", "-noBP")
    )
    return [
        "`" + " ".join(f"{format_flag(option)} {value}" for option, value in options.items()) + "`",
        f"{run.parameters / 1e6:.1f}M",
        f"{run.train_seconds:.0f}",
        f"{result.scores['CIDEr-D']:.1f} ({low:.1f} to {high:.1f})",
        bleu,
        unpenalised if name in PUBLISHED else "",
        PUBLISHED.get(name, ""),
    ]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    data, *names = sys.argv[1:] or sys.exit(__doc__)
    capcli.preprocess("flickr8k", data, reporter=ConsoleReporter())
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    for name in names or ROWS:
        print_row(build_table_row(name))
