"""`capcli info`"""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from capcli.cli.console import show_fields, show_json, show_table
from capcli.cli.options import add_options
from capcli.config.general import GeneralOptions
from capcli.workspace.files import format_size


@add_options(GeneralOptions)
def info(
    explicit_options: dict[str, Any],
    as_json: bool,
    name: Annotated[
        str | None, typer.Argument(help="A dataset, run or model file to show in detail.")
    ] = None,
) -> None:
    """List the workspace's datasets, runs and features.

    Example: capcli info flickr8k-soft
    """
    from capcli.api.info import describe_workspace
    from capcli.workspace.layout import Workspace

    workspace, reporter = Workspace(explicit_options.get("workspace")), explicit_options["reporter"]
    description = describe_workspace(workspace, name, reporter)
    if as_json:
        show_json(description)
        return
    for model in description.get("models", []):
        show_fields(_format_model_fields(model))
    if not any(description.values()):
        reporter.note(f"The workspace {workspace.root} is empty. Start with `capcli preprocess`.")
    if datasets := description["datasets"]:
        rows = [
            (
                dataset["name"],
                dataset["tokenizer"],
                dataset["vocabulary"],
                *((dataset["cases"] or dataset["images"])[split] for split in dataset["captions"]),
            )
            for dataset in datasets
        ]
        show_table(["Name", "Tokens", "Vocabulary", "Train", "Val", "Test"], rows, "Datasets", 2)
    if runs := description["runs"]:
        available_metrics = {metric for run in runs for metric in run["best"]}
        metrics = [
            metric for metric in ("BLEU-4", "CIDEr-D", "accuracy") if metric in available_metrics
        ]
        header = ["Name", "Dataset", "Decoder", "Epochs", *(f"Val {name}" for name in metrics)]
        show_table(header, (_format_run_row(run, metrics) for run in runs), "Runs", 3)
    if features := description["features"]:
        sizes = [
            (entry["recipe"], entry["images"], format_size(entry["bytes"])) for entry in features
        ]
        show_table(["Recipe", "Images", "Size"], sizes, f"Features in {workspace.store}")
    if name is not None:
        for dataset in datasets:
            show_table(["Features"], [[recipe] for recipe in dataset["features"]])
        for run in runs:
            show_fields({"encoder": run["encoder"]} | run["settings"] | format_terms(run["terms"]))


def _format_model_fields(model: dict[str, Any]) -> dict[str, object]:
    settings = ", ".join(f"{name} {value!r}" for name, value in model["settings"].items())
    return {
        "Model": f"{model['name']} ({format_size(model['bytes'])})",
        "Task": f"{model['task']}, from {model['reads']}",
        "Features": model["features"],
        "Settings": settings,
        "Parameters": f"{model['parameters']:,}",
        "Vocabulary": model["vocabulary"] or "the pretrained model's",
        "Trained on": f"{model['training_images']:,} images of {model['dataset']}",
        "Longest text": f"{model['longest_text']:,} tokens",
        "Out-of-distribution detection": "yes" if model["flags_unfamiliar"] else "no",
        **format_terms(model["terms"]),
    }


def format_terms(terms: Sequence[str]) -> dict[str, str]:
    return {"Terms": " ".join(terms)} if terms else {}


def _format_run_row(run: dict[str, Any], metrics: list[str]) -> list[str]:
    scores = (run["best"].get(metric) for metric in metrics)
    epochs = f"{run['epochs']}/{run['settings']['epochs']}"
    if not run["finished"]:
        epochs += " (unfinished)"
    cells = [run["name"], run["dataset"], run["settings"]["decoder"], epochs]
    return cells + ["" if score is None else f"{score:.1f}" for score in scores]
