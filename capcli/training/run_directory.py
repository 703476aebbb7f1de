"""Create, lock and replace run directories."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from capcli.config.training import RunConfig
from capcli.errors import CapcliError
from capcli.progress import Reporter
from capcli.workspace.files import PARTIAL_SUFFIX, acquire_file_lock, write_atomically
from capcli.workspace.layout import Workspace
from capcli.workspace.run import Run


def check_runs_unused(runs: Sequence[Run]) -> None:
    """Raise `CapcliError` if a run has results. A run with only a config counts as unused."""
    for run in runs:
        if any(path.exists() for path in run.files if path != run.config_path):
            raise CapcliError(
                f"The run {run.name} exists. Choose another --name, or add --resume or --overwrite."
            )


def reserve_run_name(workspace: Workspace, config: RunConfig) -> Run:
    """Reserve a default run name by creating its directory, which is atomic across processes."""
    variant = "scst" if config.schedule.objective == "scst" else config.model.decoder
    stem = f"{config.dataset[:80]}-{'finetuned' if config.schedule.finetune_encoder else variant}"
    for number in count(1):
        run = workspace.get_run(stem if number == 1 else f"{stem}-{number}")
        try:
            run.directory.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return run


@contextmanager
def lock_run_directory(run: Run, reporter: Reporter) -> Iterator[None]:
    """Hold the run's exclusive write lock, and delete partial files from interrupted writes."""
    busy_message = f"Another process is training {run.name}. Wait for it to end."
    with acquire_file_lock(run.directory / ".lock", busy_message) as supports_locks:
        if not supports_locks:
            reporter.note(
                f"This file system has no locks, so train {run.name} in only one process at a time."
            )
        for partial_file in run.directory.glob(f".*{PARTIAL_SUFFIX}"):
            partial_file.unlink()
        yield


def initialize_run(run: Run, config: RunConfig) -> None:
    """Write `config` and delete stale files. If `run` has a model, use `run.replacement`.

    The existing run then stays intact until `install_replacement`.
    """
    _remove_replacement(run)
    working_run = run.replacement if run.model_path.exists() else run
    # Write the config last, so that it never coexists with a previous run's files.
    for path in (working_run.history_path, working_run.plot_path, working_run.checkpoint_path):
        path.unlink(missing_ok=True)
    working_run.write_config(config)


def install_replacement(run: Run) -> None:
    """Copy the replacement's files over the run's, and then delete the replacement.

    Copying ensures that a model always exists, and that --resume can finish an interrupted swap.
    """
    if run.latest != run:
        for source, destination in zip(run.replacement.files, run.files, strict=True):
            write_atomically(destination, source.read_bytes())
        _remove_replacement(run)


def _remove_replacement(run: Run) -> None:
    run.replacement.config_path.unlink(missing_ok=True)
    shutil.rmtree(run.replacement.directory.parent, ignore_errors=True)
