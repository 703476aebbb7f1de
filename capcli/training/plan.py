"""Create the runs of a new `train` command: one for each seed."""

from contextlib import ExitStack
from pathlib import Path

from capcli.config.recipe import HF_PREFIX, EncoderChoice
from capcli.config.training import STRONG_PRESET, TrainOptions, TrainSettings
from capcli.dataset.dataset_file import Dataset
from capcli.errors import UsageError
from capcli.features.extraction import extract_features
from capcli.features.provider import Environment
from capcli.models.loading import load_model
from capcli.training import run_directory
from capcli.training.build_trainer import resolve_run_config
from capcli.training.forecast import forecast_duration
from capcli.workspace.layout import SEED_SEPARATOR
from capcli.workspace.run import Run


def create_runs(
    options: TrainOptions, settings: TrainSettings, environment: Environment, locks: ExitStack
) -> tuple[list[Run], Dataset]:
    """Lock every run and write its config before any long work, so that --resume finds them."""
    workspace, process_group, reporter = (
        environment.workspace,
        environment.process_group,
        environment.reporter,
    )
    start, dataset_name = resolve_start(options, environment), options.dataset
    if settings.preset == STRONG_PRESET and start:
        raise UsageError(
            f"--preset {STRONG_PRESET} trains a new model, so it cannot be combined with --from."
        )
    initial_model = load_model(start, environment) if start else None
    if (
        initial_model
        and dataset_name is None
        and initial_model.header.dataset in workspace.list_datasets()
    ):
        dataset_name = initial_model.header.dataset
    dataset = Dataset.load(workspace.find_dataset(dataset_name, reporter))

    seeds = tuple(range(settings.seed, settings.seed + (options.seeds or 0)))
    names = [] if options.name is None else [options.name]
    if seeds:
        stem = options.name or get_default_stem(dataset.name, settings)
        names = [f"{stem}{SEED_SEPARATOR}{seed}" for seed in seeds]
    named_runs = [workspace.get_run(name) for name in names]
    if not options.overwrite:
        process_group.run_on_main(lambda: run_directory.check_runs_unused(named_runs))
    if any(str(run.model_path.resolve()) == start for run in named_runs):
        raise UsageError("A run cannot overwrite its initial model (--from). Change --name.")
    if settings.preset == STRONG_PRESET:
        if (input_type := dataset.header.recipes[0].input_type) != "images":
            raise UsageError(
                f"--preset {STRONG_PRESET} requires images, "
                f"but {dataset.name} contains {input_type}."
            )
        reporter.note(forecast_duration(dataset, settings, len(seeds) or 1, environment))
    config = resolve_run_config(dataset, settings, start, initial_model, environment)

    def write_configs() -> list[Run]:
        runs = named_runs or [run_directory.reserve_run_name(workspace, config)]
        for run in runs:
            locks.enter_context(run_directory.lock_run_directory(run, reporter))
        if not options.overwrite:
            run_directory.check_runs_unused(runs)
        for run, seed in zip(runs, seeds or [settings.seed], strict=True):
            run_directory.initialize_run(run, config.copy_for_seed(seed, seeds))
        return runs

    runs = process_group.run_on_main(write_configs)
    if settings.get_explicit_options(EncoderChoice) and not (
        initial_model and (initial_model.tuned_weights or not initial_model.is_base_model)
    ):
        with extract_features(dataset.records, config.recipe, environment):
            pass  # includes the test split, which `evaluate` then finds in the store
    return runs, dataset


def get_default_stem(dataset_name: str, settings: TrainSettings) -> str:
    """Return what precedes the seed in the run names of `--seeds` without `--name`."""
    decoder = settings.decoder if "decoder" in settings.model_fields_set else ""
    return "-".join(filter(None, [dataset_name[:60], settings.preset or decoder]))


def resolve_start(options: TrainOptions, environment: Environment) -> str | None:
    """Return `--from` in a form that does not depend on the working directory."""
    if options.start_from is None:
        return None
    (source,) = environment.workspace.find_models([options.start_from], environment.reporter)
    if isinstance(source, Path):
        return str(source.resolve())
    directory = EncoderChoice(encoder=source).local_weights
    return f"{HF_PREFIX}{directory}" if directory else source
