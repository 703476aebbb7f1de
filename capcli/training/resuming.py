"""Find the runs of the command that `train --resume` continues, and check its options."""

import re
from contextlib import ExitStack

from capcli.config.training import RunConfig, TrainOptions, TrainSettings
from capcli.dataset.dataset_file import Dataset
from capcli.errors import CapcliError
from capcli.features.provider import Environment
from capcli.training import run_directory
from capcli.training.defaults import check_unchanged
from capcli.training.plan import get_default_stem, resolve_start
from capcli.workspace.layout import SEED_SEPARATOR
from capcli.workspace.run import Run

_SEED_RUN_NAME = re.compile(rf"(?P<stem>.+){SEED_SEPARATOR}(?P<seed>\d+)")


def reopen_runs(
    options: TrainOptions, settings: TrainSettings, environment: Environment, locks: ExitStack
) -> list[Run]:
    """Lock and return the command's runs. Seeds that have no run get a copy of its config.

    The result is empty if `--seeds` names runs of which none exists.
    """
    workspace, reporter = environment.workspace, environment.reporter
    start = resolve_start(options, environment)
    template = _find_run(options, settings, start, environment)
    if template is None:
        if options.seeds:
            reporter.note("These seeds have no run to resume, so they start now.")
            return []
        missing = "No run to resume" if options.name is None else f"No run named {options.name}"
        raise CapcliError(f"{missing} in {workspace.root}. Leave out --resume to start one.")
    config = template.latest.read_config()
    _check_options(config, options, settings, start, environment)

    runs = _list_seed_runs(template, options, settings, environment)
    if options.name is None and any(map(needs_training, runs.values())):
        reporter.note(f"Resuming {', '.join(run.name for run in runs.values())}.")
    for seed, run in runs.items():
        locks.enter_context(run_directory.lock_run_directory(run, reporter))
        if not run.latest.config_path.exists():
            run_directory.check_runs_unused([run])
            run_directory.initialize_run(run, config.copy_for_seed(seed, tuple(runs)))
        elif not _has_same_settings(run.latest.read_config(), config):
            reporter.note(f"{run.name} has other settings than {template.name}, and keeps them.")
    return list(runs.values())


def needs_training(run: Run) -> bool:
    """Return whether any step is left: an epoch, post-training, or installing a replacement."""
    if run.latest != run or not run.is_finished():
        return True
    # Without the flag, only the plot shows that post-training has ended too.
    return (
        run.read_config().finished is None
        and run.checkpoint_path.exists()
        and not run.plot_path.exists()
    )


def load_run_dataset(run: Run, options: TrainOptions, environment: Environment) -> Dataset:
    """Load the dataset that `run` started on, and check that it is unchanged."""
    config = run.latest.read_config()
    name = options.dataset or config.dataset
    dataset = Dataset.load(environment.workspace.find_dataset(name, environment.reporter))
    if dataset.header.fingerprint != config.fingerprint:
        raise CapcliError(
            f"The dataset {dataset.name} differs from the one that {run.name} started on. "
            "Start a new run."
        )
    return dataset


def _find_run(
    options: TrainOptions, settings: TrainSettings, start: str | None, environment: Environment
) -> Run | None:
    """Return the most recent unfinished run that matches the options, or else the most recent."""
    workspace = environment.workspace
    named_run = None if options.name is None or options.seeds else workspace.get_run(options.name)
    if named_run and named_run.latest.config_path.exists():
        return named_run
    runs = sorted(workspace.list_runs(), key=lambda run: -run.latest.config_path.stat().st_mtime_ns)
    if options.name is not None:
        runs = [run for run in runs if _get_stem(run) == options.name]
    elif options.dataset is not None:
        runs = [run for run in runs if run.latest.read_config().dataset == options.dataset]
    if options.seeds:
        runs = [run for run in runs if _get_stem(run)]

    def matches_options(run: Run) -> bool:
        config = run.latest.read_config()
        try:
            _check_options(config, options, settings, start, environment)
        except CapcliError:
            return False
        return True

    match = next(filter(matches_options, filter(needs_training, runs)), None)
    if match is None and options.seeds:
        match = next(filter(matches_options, runs), None)
        if options.name is None and settings.model_fields_set & {"preset", "decoder"}:
            # These options are part of the default name, so they can name runs that are new.
            runs = [
                run
                for run in runs
                if _get_stem(run) == get_default_stem(run.latest.read_config().dataset, settings)
            ]
    return match or next(iter(runs), None)


def _list_seed_runs(
    template: Run, options: TrainOptions, settings: TrainSettings, environment: Environment
) -> dict[int, Run]:
    """Return the runs to resume by seed: `template` alone, or all that `--seeds` created."""
    workspace, config = environment.workspace, template.latest.read_config()
    stem, has_seed = _get_stem(template), "seed" in settings.model_fields_set
    if stem is None or (not options.seeds and (has_seed or options.name == template.name)):
        return {config.schedule.seed: template}
    # Runs from format version 2 do not record their command's seeds.
    seeds = config.seeds or sorted(
        int(run.name.rpartition(SEED_SEPARATOR)[2])
        for run in workspace.list_runs()
        if _get_stem(run) == stem
    )
    if options.seeds:
        first_seed = settings.seed if has_seed else seeds[0]
        seeds = list(range(first_seed, first_seed + options.seeds))
    elif not config.seeds:
        environment.reporter.note(
            f"{template.name} does not record its command's --seeds. "
            "Add that option to train the seeds that have not started."
        )
    return {seed: workspace.get_run(f"{stem}{SEED_SEPARATOR}{seed}") for seed in seeds}


def _get_stem(run: Run) -> str | None:
    match = _SEED_RUN_NAME.fullmatch(run.name)
    return match["stem"] if match else None


def _has_same_settings(first: RunConfig, second: RunConfig) -> bool:
    first_fields, second_fields = first.dump_hyperparameters(), second.dump_hyperparameters()
    names = ("fingerprint", "model", "schedule", "start")
    return all(first_fields[name] == second_fields[name] for name in names)


def _check_options(
    config: RunConfig,
    options: TrainOptions,
    settings: TrainSettings,
    start: str | None,
    environment: Environment,
) -> None:
    """Reject any option that differs from the run's. With `--seeds`, `--seed` is the first."""
    if options.seeds:
        config = config.copy_for_seed(settings.seed, config.seeds)
    check_unchanged(config, settings, "--resume")
    if (
        config.recipe.copy_with_precision(environment.explicit_precision or config.recipe.precision)
        != config.recipe
    ):
        raise CapcliError(
            f"--resume cannot change the run's {config.recipe.precision} features. "
            "Leave out --precision."
        )
    if start not in (None, config.start):
        raise CapcliError(f"--resume cannot change --from ({config.start}, not {start}).")
