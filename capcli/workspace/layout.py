"""Workspace paths, and resolution of dataset, run and model names and their defaults."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from capcli.config.options import PathLike
from capcli.config.recipe import HF_PREFIX
from capcli.config.task import CAPTIONS, Task
from capcli.errors import CapcliError, UsageError, format_truncated_list
from capcli.progress import Reporter
from capcli.workspace.files import write_atomically
from capcli.workspace.run import Run

STARTER_PATH = Path(__file__).parents[1] / "starter.safetensors"
STARTER_SMALL_PATH = STARTER_PATH.with_stem("starter-small")
SEED_SEPARATOR = "-seed"  # `train --seeds` names its runs NAME-seedN

_HUB_REPOSITORY = re.compile(
    r"(hf-hub:|(https?://)?(huggingface|hf)\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)/?"
)

ModelSource = Path | str  # a model file, or hf:NAME

_FALLBACK_DESCRIPTIONS: dict[ModelSource, str] = {
    STARTER_PATH: "the starter model, which writes one English sentence about an everyday photo",
    STARTER_SMALL_PATH: "starter-small, which was trained mostly on people, dogs and outdoor "
    "scenes, and is for non-commercial research",
}


class Workspace:
    """The root directory that contains datasets, runs and, by default, the feature store."""

    def __init__(self, root: PathLike | None = None) -> None:
        self.root = Path(root or os.environ.get("CAPCLI_WORKSPACE") or "capcli-work").expanduser()
        self.store = Path(os.environ.get("CAPCLI_STORE") or self.root / "features").expanduser()
        self.is_explicit = bool(root or {"CAPCLI_WORKSPACE", "CAPCLI_STORE"} & os.environ.keys())

    def create(self) -> None:
        """Create the root directory and its .gitignore, if they do not exist."""
        gitignore_path = self.root / ".gitignore"
        if not gitignore_path.exists():
            # An existing directory may contain user files, which must not be ignored.
            patterns = "/.gitignore\n/.capcli-id\n/datasets/\n/features/\n/runs/\n"
            write_atomically(gitignore_path, patterns if self.root.exists() else "*\n")

    def get_dataset_path(self, name: str) -> Path:
        return self.root / "datasets" / _validate_name(name) / "dataset.jsonl"

    def get_run(self, name: str) -> Run:
        return Run(self.root / "runs" / _validate_name(name))

    def list_datasets(self) -> list[str]:
        """Return the dataset names, most recently modified first."""
        return _list_directories_by_recency(self.root, "datasets/[!.]*/dataset.jsonl")

    def list_runs(self, required_file: str = "config.json") -> list[Run]:
        """Return the runs that contain `required_file`, most recently modified first."""
        return [
            self.get_run(name)
            for name in _list_directories_by_recency(self.root, f"runs/[!.]*/{required_file}")
        ]

    def find_runs(self, name: PathLike) -> list[Run]:
        """Return the run with this name or directory, or else all its NAME-seedN runs.

        Only runs that have a model file match. Raises `CapcliError` if none does.
        """
        runs, seed_pattern = (
            self.list_runs("model.safetensors"),
            rf"{re.escape(str(name))}{SEED_SEPARATOR}\d+",
        )
        matches = [
            run
            for run in (*runs, Run(Path(name)))
            if run.name == Path(name).name and run.model_path.is_file()
        ]
        if Run(Path(name)) in matches and len(Path(name).parts) > 1:
            return [Run(Path(name))]
        seed_runs = sorted(
            (run for run in runs if re.fullmatch(seed_pattern, run.name)), key=lambda run: run.name
        )
        if not (matches or seed_runs):
            raise self._create_not_found_error(
                "run", name, [run.name for run in runs], "`capcli train`"
            )
        return matches[:1] or seed_runs

    def find_dataset(self, name: str | None, reporter: Reporter) -> Path:
        """Return the path of dataset `name`, or of the most recent dataset if `name` is None."""
        names = self.list_datasets()
        if name is None and names:
            name = names[0]
            reporter.note(f"Using the most recent dataset, {name}.")
        if name is None or name not in names:
            raise self._create_not_found_error("dataset", name, names, "`capcli preprocess`")
        return self.get_dataset_path(name)

    def find_models(
        self,
        names: Sequence[PathLike],
        reporter: Reporter,
        task: Task = CAPTIONS,
        dataset: str | None = None,
        fallback: ModelSource | None = None,
    ) -> list[ModelSource]:
        """Resolve each of `names` to a model source.

        If `names` is empty, return the most recent model for `task`, preferring one trained on
        `dataset`. If there is none, return `fallback`, or raise `CapcliError` if that is None.
        """
        runs = self.list_runs("model.safetensors")
        if names:
            return [self._find_model(name, runs) for name in names]
        configs = {run: run.read_config() for run in runs if run.config_path.exists()}
        runs = [r for r in runs if (configs[r].model.task if r in configs else CAPTIONS) is task]
        if not runs and fallback:
            description = _FALLBACK_DESCRIPTIONS.get(fallback, fallback)
            reporter.note(f"{self.root} has no model that {task.capability}. Using {description}.")
            return [fallback]
        if not runs:
            raise self._create_not_found_error(
                f"model that {task.capability}", None, [], task.training_commands
            )
        dataset_runs = (run for run in runs if run in configs and configs[run].dataset == dataset)
        run = next(dataset_runs, runs[0])
        reporter.note(f"Using the most recent model, {run.name}.")
        return [run.model_path]

    def _find_model(self, name: PathLike, runs: list[Run]) -> ModelSource:
        """Resolve a run name, a model file, a run directory, a starter name or hf:NAME."""
        if str(name).startswith(HF_PREFIX):
            return str(name)
        run_models = [run.model_path for run in runs if run.name == str(name)]
        bundled_models = [
            path for path in (STARTER_PATH, STARTER_SMALL_PATH) if path.stem == str(name)
        ]
        if not (run_models or bundled_models) and (
            suggestion := _suggest_pretrained_name(str(name))
        ):
            raise CapcliError(
                f"{name} is not a run or a model file. For a pretrained model, write {suggestion}."
            )
        for path in (*run_models, Path(name), Run(Path(name)).model_path, *bundled_models):
            if path.is_file():
                return path
        raise self._create_not_found_error(
            "model", name, [run.name for run in runs], "`capcli train`"
        )

    def _create_not_found_error(
        self, resource_type: str, name: object, available_names: list[str], command: str
    ) -> CapcliError:
        problem = f"No {resource_type}" if name is None else f"No {resource_type} named {name}"
        advice = (
            f"Available: {format_truncated_list(available_names, 10)}."
            if available_names
            else f"Run {command} first."
        )
        return CapcliError(f"{problem} in the workspace {self.root}. {advice}")


def _suggest_pretrained_name(name: str) -> str | None:
    """Return the `hf:` form of a transformers directory, or of a Hub repository's id or URL."""
    path = Path(name)
    if (config := path / "config.json").is_file():
        return f"{HF_PREFIX}{name}" if b'"model_type"' in config.read_bytes() else None
    match = _HUB_REPOSITORY.fullmatch(name)
    if match and path.suffix != ".safetensors" and not path.parent.is_dir():
        return f"{HF_PREFIX}{match['id']}"
    return None


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"[^./\\][^/\\]{0,99}", name):
        raise UsageError(
            f"{name!r} is not a valid directory name. Use 1 to 100 characters, with no slash "
            "and no leading dot."
        )
    return name


def _list_directories_by_recency(root: Path, pattern: str) -> list[str]:
    files = sorted(root.glob(pattern), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [path.parent.name for path in files]
