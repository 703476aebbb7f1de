"""Groups the runs of `compare` that differ only in their seed."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from capcli.config.options import PathLike
from capcli.config.recipe import HF_PREFIX
from capcli.config.training import RunConfig
from capcli.evaluation.lineage import trace_lineage
from capcli.progress import Reporter
from capcli.workspace.layout import SEED_SEPARATOR, Workspace
from capcli.workspace.run import Run

Settings = dict[str, Any]

# These mostly follow from other settings, so they are shown only where nothing else differs.
_DETAIL_PREFIXES = ("dataset_", "features_", "from_", "chooses_epoch")


def find_runs(names: Sequence[PathLike], workspace: Workspace) -> list[Run]:
    """Resolve run names and directories, including seeds that have not saved a model yet."""
    runs = []
    for name in names:
        named_runs = workspace.find_runs(name)
        runs += named_runs
        if named_runs[0].name != Path(name).name:
            pattern = rf"{re.escape(str(name))}{SEED_SEPARATOR}\d+"
            runs += [run for run in workspace.list_runs() if re.fullmatch(pattern, run.name)]
    return list({run.directory.resolve(): run for run in runs}.values())


def group_runs(runs: Sequence[Run], reporter: Reporter) -> dict[str, list[Run]]:
    """Group finished runs that differ only in their seed, by group name.

    A repeated seed is a group of its own. So is an unfinished run, unless it has no model or a
    finished seed represents its configuration, in which case it is excluded.
    """
    keys = {run: json.dumps(read_settings(run), sort_keys=True) for run in runs}
    finished_keys = {keys[run] for run in runs if run.is_finished()}
    groups: dict[object, dict[int, Run]] = {}
    for run in runs:
        seed, is_finished = run.read_config().schedule.seed, run.is_finished()
        if not is_finished and (keys[run] in finished_keys or not run.model_path.is_file()):
            reporter.note(f"{describe_unfinished_run(run)} It is excluded.")
            continue
        if not is_finished:
            reporter.note(
                f"{describe_unfinished_run(run)} Its best epoch so far is scored separately."
            )
        elif run.latest != run:
            reporter.note(
                f"The replacement of {run.name} is unfinished, so the old model is scored."
            )
        is_separate = not is_finished or seed in groups.get(keys[run], {})
        groups.setdefault(run if is_separate else keys[run], {})[seed] = run
    named_groups: dict[str, list[Run]] = {}
    for members in (list(runs_by_seed.values()) for runs_by_seed in groups.values()):
        name = _remove_seed(members[0].name) if len(members) > 1 else members[0].name
        named_groups[str(members[0].directory) if name in named_groups else name] = members
    return named_groups


def describe_unfinished_run(run: Run) -> str:
    command = f"capcli train --name {shlex.quote(run.name)} --resume"
    return f"The run {run.name} is unfinished, and `{command}` finishes it."


def read_settings(run: Run) -> Settings:
    """Flatten a run's whole resolved configuration and its ancestors', without the seeds."""
    config, *ancestors = trace_lineage(run.model_path).values() or [run.read_config()]
    settings = _flatten_config(config)
    for depth, ancestor in enumerate(ancestors, 1):
        settings |= {
            "from_" * depth + name: value for name, value in _flatten_config(ancestor).items()
        }
    return settings


def select_differing_settings(all_settings: Sequence[Settings]) -> list[Settings]:
    """Keep the settings that differ between groups, and details where nothing else differs."""
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    main_names = [name for name in names if not name.startswith(_DETAIL_PREFIXES)]
    shown_names = [
        name
        for name in names
        if any(
            first.get(name) != second.get(name)
            and (name in main_names or all(first.get(n) == second.get(n) for n in main_names))
            for first in all_settings
            for second in all_settings
        )
    ]
    return [{name: settings.get(name) for name in shown_names} for settings in all_settings]


def _flatten_config(config: RunConfig) -> Settings:
    fields = config.dump_hyperparameters()
    recipe, model, schedule = (fields.pop(name) for name in ("recipe", "model", "schedule"))
    start = fields.pop("start")
    return {
        "dataset": fields.pop("dataset"),
        "dataset_fingerprint": fields.pop("fingerprint"),
        # The resolved size and grid replace the requested ones, which may be None.
        **recipe.pop("choice"),
        "image_size": recipe.pop("image_size"),
        "grid": recipe.pop("grid"),
        "feature_precision": recipe.pop("precision"),
        **{f"features_{name}": value for name, value in recipe.items()},
        "from": start and _remove_seed(_get_model_name(start)),
        "from_path": start and _remove_seed(start),
        **{
            ("dataset_" + name if name in ("questions", "views") else name): value
            for name, value in model.items()
        },
        **schedule,
        **fields,
    }


def _get_model_name(model: str) -> str:
    if model.startswith(HF_PREFIX):
        return model
    return (Run.from_model_path(Path(model)) or Path(model)).name


def _remove_seed(name: str) -> str:
    return re.sub(rf"{SEED_SEPARATOR}\d+", "", name)
