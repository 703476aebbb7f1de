"""Resolve settings into a run's config, and build a trainer from that config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from capcli.config.model import AdapterConfig, AdapterOptions, ModelOptions
from capcli.config.recipe import HF_PREFIX, Recipe
from capcli.config.task import CAPTIONS
from capcli.config.training import PRESETS, RunConfig, Schedule, TrainSettings
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.records import Record
from capcli.dataset.training_images import TrainingImages
from capcli.errors import CapcliError, UsageError, format_flag
from capcli.evaluation.lineage import get_validation_images
from capcli.features.extraction import resolve_recipe
from capcli.features.provider import Environment, FeatureProvider
from capcli.features.store.weights import register_weights_path
from capcli.inference.predictor import FeatureSource
from capcli.limits import MAX_ADAPTER_TOKENS
from capcli.models.cases import collate_cases, count_locations
from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.pretrained import PretrainedDecoder
from capcli.models.inputs import Inputs
from capcli.models.loading import build_encoder_choice, load_model
from capcli.models.model_file import Model, ModelHeader
from capcli.progress import Reporter
from capcli.runtime.allocator import set_mmap_threshold
from capcli.text.chat import ChatVocabulary
from capcli.text.vocabulary import Vocabulary
from capcli.training.defaults import check_unchanged, choose_encoder, choose_model, choose_schedule
from capcli.training.loader import BatchLoader, InputLoader, TrainingSet
from capcli.training.loop import Trainer
from capcli.training.model_vocabulary import (
    build_vocabulary,
    create_target_encoder,
    extend_vocabulary,
)
from capcli.training.objectives.base import Objective
from capcli.training.objectives.cross_entropy import CrossEntropy
from capcli.training.objectives.self_critical import CrossEntropyThenSCST, SelfCritical
from capcli.training.selection import is_large_enough, is_model_output
from capcli.training.step import TrainStep
from capcli.training.terms import read_terms
from capcli.training.validation import Validator
from capcli.workspace.run import Run

_FEATURE_STATISTICS_SAMPLE_SIZE = 500
_SCRATCH_MODEL_OPTIONS = {"location_dropout", "word_dropout", "word_loss"}


def resolve_run_config(
    dataset: Dataset,
    settings: TrainSettings,
    start: str | None,
    initial_model: Model | None,
    environment: Environment,
) -> RunConfig:
    """Resolve every setting of a new run. `initial_model` is the model that `start` names."""
    _check_compatibility(dataset, settings, initial_model)
    initial_model = initial_model and initial_model.adapt_to_task(
        dataset.header.task, environment.reporter
    )
    model = choose_model(settings, dataset, initial_model)
    recipe = _get_initial_recipe(dataset, start, initial_model, environment)
    if initial_model is None or (initial_model.is_base_model and not initial_model.tuned_weights):
        choice = choose_encoder(settings, recipe, environment.store)
        if choice and (initial_model is None or choice.encoder == recipe.choice.encoder):
            recipe = resolve_recipe(dataset.records, choice, environment)
    config = RunConfig(
        dataset=dataset.name,
        fingerprint=dataset.header.fingerprint,
        recipe=recipe.copy_with_precision(environment.explicit_precision or recipe.precision),
        model=model,
        schedule=choose_schedule(settings, model, dataset, is_warm_start=initial_model is not None),
        start=start,
        precision=environment.runtime.precision,
        filters_vocabulary=True,
    )
    if initial_model:
        check_unchanged(config, settings, "--from")
    chooses_epoch = _can_select_epoch(config, settings, initial_model, dataset, environment)
    return config.model_copy(update={"chooses_epoch": chooses_epoch})


def _can_select_epoch(
    config: RunConfig,
    settings: TrainSettings,
    initial_model: Model | None,
    dataset: Dataset,
    environment: Environment,
) -> bool:
    """Return whether validation selects the saved epoch. If not, report why the last is kept."""
    preset = PRESETS.get(settings.preset or "", {})
    explicit_names = {
        name for name, _ in settings.get_explicit_options(Schedule).items() - preset.items()
    }
    if explicit_names & {"monitor", "patience"}:
        return True
    validation = dataset.get_split("val")
    if not is_large_enough(validation, config.model.task):
        reason = "Validation is too small to choose an epoch"
    elif (
        initial_model
        and initial_model.header.fingerprint != config.fingerprint
        and is_model_output(validation, initial_model, config.recipe, environment)
    ):
        reason = "Many validation captions are the --from model's own output, which favors it"
    else:
        return True
    environment.reporter.note(f"{reason}, so the last epoch is kept.")
    return False


def _get_initial_recipe(
    dataset: Dataset, start: str | None, initial_model: Model | None, environment: Environment
) -> Recipe:
    if initial_model is None:
        return dataset.header.recipes[0]
    recipe = initial_model.header.recipe
    if start and start.startswith(HF_PREFIX):
        choice = build_encoder_choice(start, environment)
        environment.process_group.run_on_main(
            lambda: register_weights_path(environment.store, recipe, choice)
        )
        # `preprocess` may have extracted this encoder's features at another image size.
        for dataset_recipe in dataset.header.recipes:
            if _get_weights_identity(dataset_recipe) == _get_weights_identity(recipe):
                return dataset_recipe
    return recipe


def _get_weights_identity(recipe: Recipe) -> tuple[object, ...]:
    choice = recipe.choice
    return choice.encoder, choice.encoder_weights, recipe.revision, recipe.weights_hash


def build_trainer(
    run: Run, config: RunConfig, dataset: Dataset, environment: Environment
) -> Trainer:
    """Build the trainer for `run`. `Trainer.fit` then restores the checkpoint, if there is one."""
    runtime, process_group, reporter = (
        environment.runtime,
        environment.process_group,
        environment.reporter,
    )
    training, validation = dataset.get_split("train"), dataset.get_split("val")
    if not validation:
        reporter.note("There are no validation images, so scores are computed on training images.")
        validation = training[:1000]
    # Prefer the run's saved model, since the initial model's file may have been deleted.
    source = config.start and (run.model_path if _has_saved_model(run) else config.start)
    initial_model = (
        load_model(source, environment).adapt_to_task(config.model.task) if source else None
    )

    if initial_model and config.schedule.finetune_encoder:
        pipeline = _build_pixel_pipeline(config, initial_model, environment)
    else:
        pipeline = _build_store_pipeline(config, initial_model, training, validation, environment)
    if pipeline.recipe != config.recipe:  # a resumed run must prefer the same features
        process_group.run_on_main(
            lambda: run.write_config(config.model_copy(update={"recipe": pipeline.recipe}))
        )

    prompts = [config.model.build_prompt(record.question) for record in training]
    vocabulary = _get_vocabulary(run, config, initial_model, dataset, reporter)
    encode_target = create_target_encoder(vocabulary, dataset)
    training_set = TrainingSet(training, vocabulary, prompts, pipeline.row_counts, encode_target)
    if initial_model and initial_model.base:
        training_set.check_lengths(MAX_ADAPTER_TOKENS)
        set_mmap_threshold(2**22)  # batches of short captions allocate smaller blocks
    model = _initialize_model(config, pipeline, initial_model, training_set)
    # --monitor and --patience let a small split choose among the epochs, but not discard them all.
    validates_initial_model = bool(
        initial_model
        and config.chooses_epoch
        and is_large_enough(dataset.get_split("val"), model.task)
    )
    has_candidates = validates_initial_model or config.schedule.epochs > 1
    selects_model = config.chooses_epoch and has_candidates
    validation_images = TrainingImages.from_records(
        dataset.get_split("val") if selects_model else []
    )
    if initial_model:
        validation_images |= get_validation_images(
            initial_model.origin, environment.workspace, source
        )
    header = model.header.model_copy(update={"terms": read_terms(source) if source else ()})
    model = replace(model, header=header, validation_images=validation_images)
    objective = pipeline.wrap(_build_objective(config.schedule, model, training))
    step = TrainStep(objective, config.schedule, runtime, process_group)
    return Trainer(
        run,
        config,
        replace(
            model, tuned_weights=objective.get_tuned_encoder_parameters() or model.tuned_weights
        ),
        step,
        BatchLoader(training_set, pipeline.load, runtime.device, process_group),
        Validator(validation, model.task, pipeline.features, runtime, process_group),
        process_group,
        reporter,
        validates_initial_model,
    )


def _get_vocabulary(
    run: Run, config: RunConfig, initial_model: Model | None, dataset: Dataset, reporter: Reporter
) -> Vocabulary | ChatVocabulary:
    if initial_model:
        return extend_vocabulary(initial_model, dataset, reporter)
    # The dataset's groups are not in its fingerprint, so they may have changed since the start.
    saved_vocabulary = (
        ModelHeader.read(run.model_path).vocabulary if _has_saved_model(run) else None
    )
    return saved_vocabulary or build_vocabulary(config, dataset, reporter)


def _has_saved_model(run: Run) -> bool:
    """Return whether the run's model file is current. Without a checkpoint, it is stale."""
    return run.checkpoint_path.exists() and run.model_path.exists()


@dataclass(frozen=True)
class _InputPipeline:
    """The source of a run's inputs: stored features, or pixels for encoder fine-tuning."""

    recipe: Recipe
    load: InputLoader[Any]  # for training
    features: FeatureSource  # for validation
    row_counts: Sequence[int] = ()  # per training case; empty if all cases are single images
    wrap: Callable[[Objective[Inputs]], Objective[Any]] = lambda objective: objective


def _build_store_pipeline(
    config: RunConfig,
    initial_model: Model | None,
    training: list[Record],
    validation: list[Record],
    environment: Environment,
) -> _InputPipeline:
    provider = FeatureProvider(
        environment, config.recipe, initial_model.tuned_weights if initial_model else {}
    )
    provider.prepare(training + validation)
    provider.unload_encoder()

    def load(records: Sequence[Record], prompt: Tensor | None) -> Inputs:
        return collate_cases(list(map(provider.read, records)), config.recipe, prompt)

    row_counts = []
    if config.recipe.is_bag or any(len(record.views) > 1 for record in training):
        row_counts = [count_locations(provider.read(record), config.recipe) for record in training]
    return _InputPipeline(
        config.recipe.copy_with_precision(provider.list_precisions(training)[0]),
        load,
        provider,
        row_counts,
    )


def _build_pixel_pipeline(
    config: RunConfig, initial_model: Model, environment: Environment
) -> _InputPipeline:
    from capcli.training.objectives.finetuning import (  # imports timm
        EncoderFinetuning,
        OnTheFlyEncoder,
    )

    # A resumed run's saved model has newer encoder weights than its config's `tuned_hash`.
    recipe = config.recipe.model_copy(update={"tuned_hash": initial_model.header.recipe.tuned_hash})
    network = environment.load_network(recipe, initial_model.tuned_weights).float()
    encoder = OnTheFlyEncoder(network, environment.runtime)
    return _InputPipeline(
        config.recipe,
        encoder.load_pixels,
        encoder,
        wrap=lambda inner: EncoderFinetuning(network, inner),
    )


def _initialize_model(
    config: RunConfig,
    pipeline: _InputPipeline,
    initial_model: Model | None,
    training_set: TrainingSet,
) -> Model:
    """Create the model as it is before the first step. Resuming then loads a checkpoint into it."""
    vocabulary = training_set.vocabulary
    # A few short corrections must not truncate the captions that the initial model writes.
    inherited_length = (
        initial_model.header.longest_caption
        if initial_model and not initial_model.is_base_model
        else 0
    )
    header = ModelHeader(
        config=config.model,
        recipe=pipeline.recipe,
        vocabulary=None if isinstance(vocabulary, ChatVocabulary) else vocabulary,
        language_hash=initial_model.header.language_hash if initial_model else None,
        longest_caption=max(int(training_set.lengths.max()), inherited_length),
        dataset=config.dataset,
        fingerprint=config.fingerprint,
        vocabulary_is_shareable=(
            initial_model.header.vocabulary_is_shareable
            if initial_model
            else config.filters_vocabulary
        ),
    )
    training_images = TrainingImages.from_records(training_set.records)
    if initial_model:
        model = replace(
            initial_model,
            header=header,
            training_images=initial_model.training_images | training_images,
            network=None,
            ood_detector=None,
        )
        if (
            isinstance(model.decoder, ScratchDecoder)
            and vocabulary.size > initial_model.vocabulary.size
        ):
            model.decoder.grow_vocabulary(training_set.count_tokens())
        if (
            isinstance(config.model, AdapterConfig)
            and initial_model.base
            and initial_model.is_base_model
        ):
            return replace(model, decoder=PretrainedDecoder(initial_model.base, config.model.rank))
        return model
    decoder = header.build_decoder()
    samples = (
        pipeline.load([record], None)
        for record in training_set.sample_records(_FEATURE_STATISTICS_SAMPLE_SIZE)
    )
    decoder.initialize_from_data(samples, training_set.count_tokens())
    return Model(header, decoder, training_images)


def _build_objective(
    schedule: Schedule, model: Model, training: Sequence[Record]
) -> Objective[Inputs]:
    if schedule.objective == "xe" and not schedule.scst_epochs:
        return CrossEntropy(model.decoder, schedule)
    references = [record.captions for record in training]
    self_critical = SelfCritical(
        model.decoder, model.vocabulary, references, model.header.longest_caption
    )
    return CrossEntropyThenSCST(self_critical, schedule) if schedule.scst_epochs else self_critical


def _check_compatibility(
    dataset: Dataset, settings: TrainSettings, initial_model: Model | None
) -> None:
    task, is_self_critical = dataset.header.task, settings.objective == "scst"
    if not dataset.header.captions["train"]:
        raise CapcliError(
            f"The dataset {dataset.name} has no training captions. Choose another dataset."
        )
    if (is_self_critical or settings.scst_epochs) and task is not CAPTIONS:
        option = "--objective scst" if is_self_critical else "--scst-epochs"
        raise UsageError(f"{option} requires captions, but {dataset.name} contains {task.name}.")
    if "monitor" in settings.model_fields_set and settings.monitor not in task.monitors:
        raise UsageError(
            f"For {task.name}, --monitor must be one of {', '.join(task.monitors)}, "
            f"not {settings.monitor}."
        )
    if initial_model is None and (is_self_critical or settings.finetune_encoder):
        phase = "--objective scst" if is_self_critical else "--finetune-encoder"
        raise UsageError(f"{phase} requires a trained initial model. Specify it with --from.")
    recipe = dataset.header.recipes[0]
    if settings.finetune_encoder and recipe.is_bag:
        raise UsageError(
            f"--finetune-encoder requires images, but {dataset.name} contains {recipe.input_type}."
        )
    if initial_model:
        initial_model.check_input_type(recipe, dataset.name)
    if initial_model and initial_model.base:
        if inapplicable_names := [
            *settings.get_explicit_options(ModelOptions),
            *settings.model_fields_set & _SCRATCH_MODEL_OPTIONS,
        ]:
            raise UsageError(
                f"{format_flag(min(inapplicable_names))} does not apply to a pretrained model."
            )
    elif inapplicable_names := list(settings.get_explicit_options(AdapterOptions)):
        raise UsageError(
            f"{format_flag(min(inapplicable_names))} needs a pretrained model, "
            "such as --from starter."
        )
    elif initial_model and initial_model.task is not task:
        raise CapcliError(
            f"For the dataset {dataset.name}, --from needs a model that {task.capability}."
        )
