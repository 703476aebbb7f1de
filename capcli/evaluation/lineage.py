"""The runs and datasets that a model descends from through `train --from`."""

from contextlib import suppress
from pathlib import Path

from capcli.config.training import RunConfig
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.dataset.training_images import TrainingImages, TrainingProvenance
from capcli.errors import CapcliError
from capcli.progress import SILENT, Reporter
from capcli.workspace.layout import ModelSource, Workspace
from capcli.workspace.run import Run


def find_run(model: ModelSource) -> Run | None:
    """Return the run that a model file belongs to, if its config.json is readable."""
    if run := Run.from_model_path(Path(model)):
        with suppress(OSError, CapcliError):  # a model file is usable without its run
            run.read_config()
            return run
    return None


def trace_lineage(model: ModelSource | None) -> dict[Run, RunConfig]:
    """Return the model's run and then its ancestors, as far as their directories exist."""
    lineage: dict[Run, RunConfig] = {}
    while model and (run := find_run(model)) and run not in lineage:
        lineage[run] = run.read_config()
        model = lineage[run].start
    return lineage


def get_validation_images(
    origin: TrainingProvenance,
    workspace: Workspace,
    model: ModelSource | None = None,
    reporter: Reporter = SILENT,
) -> TrainingImages:
    """Return the images that selected a model or one of its ancestors.

    Model files written before 0.3.0 do not record them. For those, they are the val splits of the
    datasets in the lineage of `model` that still exist unchanged.
    """
    if origin.validation_images is not None:
        return origin.validation_images
    lineage = trace_lineage(model)
    workspaces = [
        workspace,
        *(Workspace(run.directory.absolute().parent.parent) for run in lineage),
    ]
    dataset_versions = [(origin.dataset, origin.fingerprint)]
    dataset_versions += [(config.dataset, config.fingerprint) for config in lineage.values()]
    images = TrainingImages.from_records([])
    for name, fingerprint in dict.fromkeys(dataset_versions):
        if dataset := _find_dataset(fingerprint, workspaces):
            images |= TrainingImages.from_records(dataset.get_split("val"))
        elif lineage:
            reporter.note(
                f"{next(iter(lineage)).name} does not record its validation images, and the "
                f"dataset {name} was changed or removed, so the scores cannot exclude them."
            )
    return images


def _find_dataset(fingerprint: str, workspaces: list[Workspace]) -> Dataset | None:
    for file in (w.get_dataset_path(name) for w in workspaces for name in w.list_datasets()):
        with suppress(CapcliError):  # a corrupt dataset must not prevent scoring another
            if DatasetHeader.read(file).fingerprint == fingerprint:
                return Dataset.load(file)
    return None
