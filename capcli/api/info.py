"""`info`: describes the contents of a workspace. It does not import torch."""

from pathlib import Path
from typing import Any

from capcli.config.recipe import Recipe
from capcli.dataset.dataset_file import DatasetHeader
from capcli.errors import CapcliError
from capcli.features.store.features import FeatureSet, list_stored_recipes
from capcli.features.store.leases import refresh_workspace_registration
from capcli.progress import Reporter
from capcli.training.terms import read_terms
from capcli.workspace.layout import STARTER_PATH, STARTER_SMALL_PATH, Workspace
from capcli.workspace.model_summary import describe_model
from capcli.workspace.run import Run


def describe_workspace(
    workspace: Workspace, name: str | None, reporter: Reporter
) -> dict[str, list[dict[str, Any]]]:
    """Describe all datasets, runs and features, or only the dataset, run or model file `name`."""
    refresh_workspace_registration(workspace)
    description: dict[str, list[dict[str, Any]]] = {"datasets": [], "runs": [], "features": []}
    entries = [
        ("datasets", entry_name, _describe_dataset) for entry_name in workspace.list_datasets()
    ]
    entries += [("runs", run.name, _describe_run) for run in workspace.list_runs()]
    if name is not None and not (entries := [entry for entry in entries if entry[1] == name]):
        bundled_models = [path for path in (STARTER_PATH, STARTER_SMALL_PATH) if path.stem == name]
        if path := next(
            filter(Path.is_file, [Path(name), Run(Path(name)).model_path, *bundled_models]), None
        ):
            model = {"name": name} | describe_model(path) | {"terms": read_terms(path)}
            return description | {"models": [model]}
        raise CapcliError(f"No dataset or run named {name} in {workspace.root}, and no such file.")
    for section, entry_name, describe in entries:
        try:
            description[section].append({"name": entry_name} | describe(workspace, entry_name))
        except CapcliError as error:  # one unreadable file must not abort the listing
            reporter.note(str(error))
    if name is None:
        description["features"] = [
            _describe_features(workspace, recipe) for recipe in list_stored_recipes(workspace.store)
        ]
    else:
        for run in description["runs"]:
            run["terms"] = read_terms(workspace.get_run(name).model_path)
    return description


def _describe_dataset(workspace: Workspace, name: str) -> dict[str, Any]:
    header = DatasetHeader.read(workspace.get_dataset_path(name))
    fields = header.model_dump(
        include={"images", "cases", "captions", "questions", "tokenizer", "vocabulary"}
    )
    return fields | {"features": [str(recipe) for recipe in header.recipes]}


def _describe_run(workspace: Workspace, name: str) -> dict[str, Any]:
    run = workspace.get_run(name)
    config, history, best = run.read_config(), run.read_history(), run.read_progress().best
    return {
        "dataset": config.dataset,
        "encoder": config.recipe.choice.encoder,
        "settings": config.model.model_dump() | config.schedule.model_dump(),
        "epochs": len(history),
        "finished": run.is_finished(),
        "best": best.validation if best else {},
        "history": [epoch.to_history_entry() for epoch in history],
    }


def _describe_features(workspace: Workspace, recipe: Recipe) -> dict[str, Any]:
    features = FeatureSet(workspace.store, recipe)
    return {"recipe": str(recipe), "images": len(features), "bytes": features.size}
