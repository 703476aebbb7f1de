"""Every feature through the command line and through Python, on a small and a large input."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from feature_inputs import write_inputs
from timing import disable_shared_store, print_header, print_row, run_capcli

import capcli
from capcli.dataset.dataset_file import Dataset

SIZES = (10, 100)  # images


def generate_steps(files: Path, images: list[Path], **workspace_options: object) -> Iterator[tuple]:
    """Yield each step's label, CLI arguments and equivalent Python call."""
    captions, questions, results = (
        files / "captions.csv",
        files / "questions.csv",
        files / "out.json",
    )
    train_options, warm_start_arguments = (
        {"epochs": 1, **workspace_options},
        ("train", "--from", "first", "--epochs", 1),
    )
    yield (
        "preprocess",
        ("preprocess", "custom", captions),
        lambda: capcli.preprocess("custom", captions, **workspace_options),
    )
    yield (
        "train, 1 epoch",
        ("train", "--name", "first", "--epochs", 1),
        lambda: capcli.train(name="first", **train_options),
    )
    yield (
        "evaluate",
        ("evaluate", "-o", results),
        lambda: capcli.evaluate(output=results, **workspace_options),
    )
    yield (
        "evaluate --predictions",
        ("evaluate", "--predictions", results, "--references", captions, "--subset"),
        lambda: capcli.score(results, captions, subset=True),
    )
    yield (
        "caption",
        ("caption", *images),
        lambda: capcli.Captioner.load(**workspace_options).caption(images),
    )
    yield (
        "caption --attention",
        ("caption", *images, "--attention", files / "maps"),
        lambda: list(capcli.Captioner.load(**workspace_options).stream(images, attention=True)),
    )
    yield (
        "evaluate --report",
        ("evaluate", "--report", files / "command.html"),
        lambda: capcli.evaluate(report=files / "python.html", **workspace_options),
    )
    yield (
        "train --objective scst",
        (*warm_start_arguments, "--name", "second", "--objective", "scst"),
        lambda: capcli.train(start_from="first", name="second", objective="scst", **train_options),
    )
    yield (
        "compare",
        ("compare", "first", "second"),
        lambda: capcli.compare(["first", "second"], **workspace_options),
    )
    yield (
        "train --finetune-encoder",
        (*warm_start_arguments, "--finetune-encoder"),
        lambda: capcli.train(start_from="first", finetune_encoder=True, **train_options),
    )
    for name in ("views", "bags", "slides"):
        table = files / f"{name}.csv"
        yield (
            f"preprocess {name}",
            ("preprocess", "custom", table, "--name", name),
            partial(capcli.preprocess, "custom", table, name=name, **workspace_options),
        )
        yield f"train on {name}", ("train", "--epochs", 1), lambda: capcli.train(**train_options)
    yield (
        "preprocess vqa",
        ("preprocess", "vqa", questions),
        lambda: capcli.preprocess("vqa", questions, **workspace_options),
    )
    yield "train on questions", ("train", "--epochs", 1), lambda: capcli.train(**train_options)
    if len(images) == SIZES[0]:  # these take no dataset
        yield (
            "ask",
            ("ask", images[0], "what"),
            lambda: capcli.Answerer.load(**workspace_options).ask(images[0], "what"),
        )
        yield (
            "export",
            ("export", "-m", "first", "-o", files / "m.onnx"),
            lambda: capcli.export(
                files / "m.onnx", model="first", workspace=workspace_options["workspace"]
            ),
        )


def time_features(directory: Path, data: Dataset, precision: str) -> None:
    rows: dict[str, list[str]] = {}
    for size in SIZES:
        files = directory / f"features-{size}"
        write_inputs(files, data.records[:size])
        images = [record.image for record in data.records[-size:]]  # new to these workspaces
        workspace_options = {"workspace": files / "python", "device": "cpu", "precision": precision}
        with disable_shared_store():
            for label, arguments, call in generate_steps(files, images, **workspace_options):
                hardware = ("--device", "cpu", "--precision", precision)
                if label in ("export", "evaluate --predictions"):
                    hardware = ()
                command_seconds = run_capcli(
                    *arguments, "--workspace", files / "command", *hardware
                ).seconds
                start_time = time.perf_counter()
                call()
                rows.setdefault(label, []).extend(
                    f"{s:.1f}" for s in (command_seconds, time.perf_counter() - start_time)
                )
    print_header(
        "Seconds",
        *(f"{interface}, {size} images" for size in SIZES for interface in ("Command", "Python")),
    )
    for label, cells in rows.items():
        print_row(label, *cells)
