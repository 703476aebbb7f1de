"""Times capcli beside its baselines, and prints the tables of docs/performance.md.

    python benchmarks/run.py DATA_DIR PEER_CHECKOUT [--only PART ...]

DATA_DIR holds Flickr8k. Set CAPCLI_STORE to a store with its features, or they are made first.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from features import time_features
from models import compare_models
from PIL import Image
from timing import (
    BENCHMARK_DIRECTORY,
    disable_shared_store,
    print_durations,
    print_header,
    run_capcli,
    run_python,
)

from capcli.config.recipe import DEFAULT_ENCODER
from capcli.dataset.dataset_file import Dataset
from capcli.runtime.device import Runtime
from capcli.workspace.layout import Workspace

PLAIN_LOOP = BENCHMARK_DIRECTORY / "plain_loop.py", DEFAULT_ENCODER


def time_encoding(options: argparse.Namespace, directory: Path, data: Dataset) -> None:
    photos = directory / "photos"
    photos.mkdir()
    grain = np.random.default_rng(0).integers(0, 12, (3000, 4000, 3), np.uint8)
    for record in data.records[: options.photos]:
        pixels = np.asarray(Image.open(record.image).convert("RGB").resize((4000, 3000)))
        Image.fromarray(pixels.clip(0, 243) + grain).save(photos / record.image.name, quality=90)
        (photos / f"{record.image.stem}.txt").write_text(record.captions[0])
    sources = {
        "flickr8k": ("Flickr8k images", options.data, "--limit", options.limit),
        "custom": ("12-megapixel JPEGs", photos),
    }
    for reader, (label, *source) in sources.items():
        workspace = Workspace(directory / reader)
        arguments = "preprocess", reader, *source, "--workspace", workspace.root, *options.hardware
        with disable_shared_store():
            first, again = run_capcli(*arguments), run_capcli(*arguments)
        paths = [
            str(record.image) for record in Dataset.load(workspace.get_dataset_path(reader)).records
        ]
        (directory / "paths").write_text("\n".join(paths))
        plain, work = (
            run_python(*PLAIN_LOOP, directory / "paths"),
            f"`preprocess`, {len(paths):,} {label}",
        )
        print_durations(work, first.seconds, "plain loop", plain.seconds)
        if reader == "flickr8k":
            print_durations("The same again", again.seconds, "first run", first.seconds)


def time_models(options: argparse.Namespace, directory: Path, data: Dataset) -> None:
    """Time a subset of Flickr8k, with its whole vocabulary."""
    records = (
        data.get_split("train")[:1280] + data.get_split("val")[:32] + data.get_split("test")[:500]
    )
    part = Dataset.create("part", records, data.vocabulary, data.header.recipes)
    part.save(Workspace(directory).get_dataset_path("part"))
    compare_models(options.peer, directory, "part", 1, *options.hardware)


def time_startup(options: argparse.Namespace, directory: Path, data: Dataset) -> None:
    torch = run_python("-c", "import torch", rounds=3).seconds
    for label, *more in (("--help",), ("info", "--workspace", directory)):
        seconds = run_capcli(label, *more, rounds=3).seconds
        print_durations(f"`capcli {label}`", seconds, "`import torch`", torch)
    with disable_shared_store():
        arguments = data.records[0].image, "-m", "starter-small", "--workspace", directory / "empty"
        cold = run_capcli("caption", *arguments, *options.hardware, rounds=3).seconds
    loading = run_python(*PLAIN_LOOP, rounds=3).seconds
    print_durations("`caption`, one image, cold", cold, "loading the encoder", loading)


def main() -> None:
    parts = {"encoding": time_encoding, "models": time_models, "starting": time_startup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=[*parts, "features"], default=[*parts, "features"]
    )
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--limit", type=int, default=6000, help="images per split to encode")
    parser.add_argument("--photos", type=int, default=300, help="large JPEGs to encode")
    options = parser.parse_args()
    options.hardware = "--device", "cpu", "--precision", options.precision
    print(f"{Runtime.select('cpu', options.precision)}\n")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_capcli("preprocess", "flickr8k", options.data, "--workspace", directory)
        data = Dataset.load(Workspace(directory).get_dataset_path("flickr8k"))
        print_header("Work", "capcli", "Baseline", "Ratio")
        for part in filter(parts.get, options.only):
            parts[part](options, directory, data)
        if "features" in options.only:
            print()
            time_features(directory, data, options.precision)


if __name__ == "__main__":
    main()
