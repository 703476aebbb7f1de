"""Times a pretrained model in capcli beside transformers and peft, on the same cores.

    python benchmarks/pretrained.py CAPTIONS.csv [--precision fp32]

The table has the columns image, split and caption. capcli is timed as whole commands, from an empty
store. The slow baselines run on a sample, and their rate is scaled up to the same work.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path

from timing import (
    BENCHMARK_DIRECTORY,
    TimedRun,
    disable_shared_store,
    print_durations,
    print_header,
    run_capcli,
    run_python,
)

from capcli.config.recipe import HF_PREFIX, STARTER_BASE
from capcli.config.task import CAPTIONS
from capcli.runtime.device import Runtime

MAX_TOKENS, EPOCHS = 40, 3


def run_baseline(work: str, options: argparse.Namespace, *arguments: object) -> TimedRun:
    name = STARTER_BASE.removeprefix(HF_PREFIX)
    return run_python(
        BENCHMARK_DIRECTORY / "plain_vlm.py", work, name, options.precision, *arguments
    )


def extrapolate_seconds(sample: TimedRun, count: int) -> float:
    """Return the startup time of `sample` plus its time per item for `count` items."""
    return sample.seconds + sample.json["seconds"] * (count / sample.json["count"] - 1)


def time_captioning(options: argparse.Namespace, directory: Path, rows: list[dict]) -> None:
    photos = list(dict.fromkeys(row["image"] for row in rows))[: options.photos]
    prompt_arguments = CAPTIONS.prompt, MAX_TOKENS
    card = extrapolate_seconds(
        run_baseline("card", options, *prompt_arguments, *photos[:6]), len(photos)
    )
    batched = run_baseline("batched", options, *prompt_arguments, *photos).seconds

    def time_capcli(workspace: str, *flags: object) -> float:
        workspace_options = "--workspace", directory / workspace
        return run_capcli("caption", *photos, *flags, *workspace_options, *options.hardware).seconds

    greedy = "-m", STARTER_BASE, "--beam", 1, "--max-length", MAX_TOKENS
    first, work = time_capcli("greedy", *greedy), f"`caption`, {len(photos)} photos"
    print_durations(f"{work}, greedy", first, "the model card's recipe", card)
    print_durations(f"{work}, greedy", first, "batched `generate`, no tiles", batched)
    print_durations(f"{work}, the starter", time_capcli("starter"), "the same", batched)
    again = time_capcli("greedy", *greedy, "--prompt", "What is the main colour?")
    print_durations("Another prompt on the same photos", again, "its first run", first)


def time_adapter_training(options: argparse.Namespace, directory: Path, rows: list[dict]) -> None:
    pairs = [(row["image"], row["caption"]) for row in rows if row["split"] == "train"]
    (directory / "pairs.json").write_text(json.dumps(random.Random(0).sample(pairs, 48)))
    baseline_result = extrapolate_seconds(
        run_baseline("adapt", options, directory / "pairs.json"), EPOCHS * len(pairs)
    )
    with (directory / "table.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row for row in rows if row["split"] != "test")
    workspace_options = "--workspace", directory / "adapting", *options.hardware
    capcli_result = run_capcli(
        "preprocess", "custom", file.name, "--encoder", STARTER_BASE, *workspace_options
    ).seconds
    capcli_result += run_capcli(
        "train", "--from", STARTER_BASE, "--epochs", EPOCHS, *workspace_options
    ).seconds
    work = f"`preprocess` and {EPOCHS} epochs on {len(pairs):,} captions, with validation"
    print_durations(work, capcli_result, "a peft loop from pixels", baseline_result)


def main() -> None:
    parts = {"captioning": time_captioning, "adapting": time_adapter_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--photos", type=int, default=96, help="how many to caption")
    options = parser.parse_args()
    options.precision = Runtime.select("cpu", options.precision).precision
    options.hardware = "--device", "cpu", "--precision", options.precision
    with options.table.open(newline="", encoding="utf-8") as file:
        root = options.table.parent.resolve()
        rows = [row | {"image": str(root / row["image"])} for row in csv.DictReader(file)]
    print_header("Work", f"capcli, {options.precision}", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as directory, disable_shared_store():
        for name in options.only:
            parts[name](options, Path(directory), rows)


if __name__ == "__main__":
    main()
