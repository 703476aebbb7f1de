"""`train`: trains a model on a dataset's features, and saves the model file."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from capcli.api.keywords import expand_options
from capcli.config.model import AdapterConfig, ModelConfig
from capcli.config.recipe import Recipe
from capcli.config.training import TrainOptions
from capcli.dataset.dataset_file import Dataset
from capcli.evaluation.bootstrap import Scores
from capcli.evaluation.metrics.diversity import format_collapse_warning
from capcli.features.provider import Environment
from capcli.models.decoders import get_decoder_class
from capcli.runtime.process_group import init_process_group
from capcli.training import run_directory
from capcli.training.build_trainer import build_trainer
from capcli.training.defaults import merge_settings
from capcli.training.loop import Trainer, check_saved_model
from capcli.training.plan import create_runs
from capcli.training.post_training import run_post_training
from capcli.training.resuming import load_run_dataset, needs_training, reopen_runs
from capcli.workspace.files import write_atomically
from capcli.workspace.model_summary import describe_model
from capcli.workspace.run import Run


@dataclass(frozen=True)
class TrainResult:
    """A finished run. `best` holds the validation scores of its saved model."""

    run: str
    model: Path
    epochs: int
    best_epoch: int
    best: Scores
    parameters: int
    train_seconds: float
    captions_per_second: float
    seeds: Sequence[TrainResult] = ()  # all the runs of --seeds, of which this is the first


@expand_options(TrainOptions)
def train(options: TrainOptions) -> TrainResult:
    """Train a model to generate captions or to answer questions.

    Args:
        dataset: The dataset's name. The keywords are the flags of `capcli train`.
        start_from: As `--from`: the initial model of a warm start.

    Returns:
        The first run's result. With several seeds, its `seeds` holds every run's result.

    Raises:
        CapcliError: The dataset or an option is invalid, or training fails.
    """
    settings = merge_settings(options)
    options = options.model_copy(update={"encoder_weights": settings.encoder_weights})
    advice = "Add --resume to continue from the last checkpoint."
    with init_process_group(advice) as process_group, ExitStack() as locks:
        environment = Environment.from_options(options, process_group)
        runs, dataset = [], None
        if options.resume:
            runs = process_group.run_on_main(
                lambda: reopen_runs(options, settings, environment, locks)
            )
        if not runs:
            runs, dataset = create_runs(options, settings, environment, locks)
        for run in runs:
            if process_group.run_on_main(partial(needs_training, run)):
                _train_run(run, dataset or load_run_dataset(run, options, environment), environment)
            else:
                process_group.run_on_main(partial(check_saved_model, run))
                environment.reporter.note(f"{run.name} has already finished.")
        results = process_group.run_on_main(lambda: [_read_result(run) for run in runs])
        return replace(results[0], seeds=results if options.seeds or len(runs) > 1 else ())


def _train_run(run: Run, dataset: Dataset, environment: Environment) -> None:
    process_group = environment.process_group
    working_run = process_group.run_on_main(lambda: run.latest)
    config = process_group.run_on_main(working_run.read_config)
    if config.precision == config.recipe.precision == "fp32" != environment.runtime.precision:
        environment = replace(environment, precision="fp32")  # the original --precision
    if working_run.read_history() and not working_run.checkpoint_path.exists():
        environment.reporter.note(
            f"{working_run.checkpoint_path} is missing, so {run.name} restarts from the beginning."
        )
    runtime = environment.runtime
    # Each rank has its own seed; the initial weights are broadcast from rank 0.
    with runtime.fork_rng(config.schedule.seed + process_group.rank), runtime.disable_triton():
        trainer = build_trainer(working_run, config, dataset, environment)
        environment.reporter.note(_format_run_summary(trainer, environment))
        trainer.fit()
        run_post_training(trainer, dataset.get_split("val"), environment)
    process_group.run_on_main(lambda: _finalize_run(run, trainer))
    _report_outcome(trainer)


def _describe_architecture(model: ModelConfig | AdapterConfig, recipe: Recipe) -> str:
    if isinstance(model, AdapterConfig):
        return f"LoRA of rank {model.rank} on {recipe.choice.encoder}"
    layers = f"{model.layers}-layer"
    if "cell" in get_decoder_class(model.decoder).specific_options:
        layers += f" {model.cell.upper()}"
    return f"{model.decoder}, {layers}, width {model.width}"


def _format_run_summary(trainer: Trainer, environment: Environment) -> str:
    config, schedule = trainer.config, trainer.schedule
    phases = []
    if schedule.objective == "scst":
        phases.append("self-critical")
    if schedule.finetune_encoder:
        phases.append("fine-tuning the encoder")
    scst_suffix = (
        f" (the last {schedule.scst_epochs} self-critical)" if schedule.scst_epochs else ""
    )
    phases.append(f"{schedule.epochs} epochs{scst_suffix}, {schedule.batch_size} images per batch")
    hardware = str(environment.runtime)
    if environment.process_group.world_size > 1:
        hardware += f", in {environment.process_group.world_size} processes"
    return (
        f"Run {trainer.run.name}: {_describe_architecture(config.model, config.recipe)}; "
        f"{', '.join(phases)}, lr {schedule.lr:.2g}; "
        f"{trainer.step.parameter_count:,} parameters on {hardware}."
    )


def _finalize_run(run: Run, trainer: Trainer) -> None:
    # Imported here so that matplotlib does not delay the first training step.
    from capcli.report.curves import plot_training_curves

    write_atomically(trainer.run.plot_path, plot_training_curves(trainer.progress.history))
    trainer.run.write_config(trainer.run.read_config().model_copy(update={"finished": True}))
    run_directory.install_replacement(run)


def _report_outcome(trainer: Trainer) -> None:
    progress, best = trainer.progress, trainer.progress.best
    assert best is not None
    if not progress.best_epoch:
        trainer.reporter.note(
            "No epoch improved on the initial model, so the initial model is kept."
        )
    if warning := format_collapse_warning(
        best.commonest_caption_share, len(trainer.validator.records)
    ):
        trainer.reporter.note(warning)


def _read_result(run: Run) -> TrainResult:
    progress = run.read_progress()
    seconds = sum(epoch.train_seconds for epoch in progress.history)
    caption_count = sum(epoch.captions for epoch in progress.history)
    return TrainResult(
        run=run.name,
        model=run.model_path,
        epochs=len(progress.history),
        best_epoch=progress.best_epoch,
        best=progress.best.validation if progress.best else {},
        parameters=progress.parameter_count or describe_model(run.model_path)["parameters"],
        train_seconds=seconds,
        captions_per_second=caption_count / seconds if seconds else 0,
    )
