"""Merge the user's options with defaults that depend on the dataset."""

import math
import tomllib
from fractions import Fraction
from pathlib import Path
from typing import Any

from capcli.config.model import DECODERS, AdapterConfig, AdapterOptions, ModelConfig, ModelOptions
from capcli.config.recipe import EncoderChoice, Recipe, check_encoder_options_apply
from capcli.config.task import QUESTIONS
from capcli.config.training import (
    CROSS_ENTROPY_OPTIONS,
    PRESETS,
    STRONG_PRESET,
    RunConfig,
    Schedule,
    TrainOptions,
    TrainSettings,
)
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.dataset.records import compute_mean_text_bytes, has_long_texts
from capcli.errors import CapcliError, UsageError, format_flag, format_truncated_list
from capcli.features.store.weights import inherit_encoder_choice
from capcli.models.decoders import get_decoder_class
from capcli.models.model_file import Model

_TYPICAL_CAPTION_BYTES = 55


def merge_settings(options: TrainOptions) -> TrainSettings:
    """Merge flags, the TOML file and the preset, in decreasing order of precedence.

    Only the values from these three sources count as explicit in the result.
    """
    file_values = {} if options.config is None else _read_toml(Path(options.config))
    explicit_values = TrainSettings.from_keywords(
        **file_values | options.get_explicit_options(TrainSettings)
    ).get_explicit_options(TrainSettings)
    preset = dict(PRESETS.get(explicit_values.get("preset", ""), {}))
    if explicit_values.get("encoder", preset.get("encoder")) != preset.get("encoder"):
        preset.pop("grid", None)  # the preset's grid is specific to its encoder
    settings = TrainSettings.from_keywords(**preset | explicit_values)
    inapplicable_names = explicit_values.keys() & _get_decoder_specific_options() - set(
        get_decoder_class(settings.decoder).specific_options
    )
    # With --resume or --from, the existing model determines the decoder instead.
    if inapplicable_names and not (options.resume or options.start_from):
        raise UsageError(
            f"{format_flag(min(inapplicable_names))} does not apply "
            f"to --decoder {settings.decoder}."
        )
    for name in CROSS_ENTROPY_OPTIONS:
        if settings.get_explicit_options(Schedule).get(name) and settings.objective == "scst":
            raise UsageError(f"{format_flag(name)} does not apply to --objective scst.")
    return settings


def choose_encoder(
    settings: TrainSettings, default_recipe: Recipe, store: Path
) -> EncoderChoice | None:
    """Return the encoder settings that were requested, or None to use `default_recipe`."""
    if not (explicit_values := settings.get_explicit_options(EncoderChoice)):
        return None
    check_encoder_options_apply(explicit_values, default_recipe.input_type)
    if (
        explicit_values.get("encoder", default_recipe.choice.encoder)
        != default_recipe.choice.encoder
    ):
        return EncoderChoice.from_keywords(
            **{"magnification": default_recipe.choice.magnification} | explicit_values
        )
    return inherit_encoder_choice(store, default_recipe, explicit_values)


def choose_model(
    settings: TrainSettings, dataset: Dataset, initial_model: Model | None = None
) -> ModelConfig | AdapterConfig:
    header = dataset.header
    if initial_model:
        config = initial_model.header.config
        if not isinstance(config, AdapterConfig):
            return config
        if initial_model.is_base_model:
            return config.model_copy(update={"rank": settings.rank, "prompt": settings.prompt})
        return config.model_copy(
            update=settings.get_explicit_options(AdapterOptions) | {"rank": config.rank}
        )
    values: dict[str, Any] = {
        "width": 512 if _is_large(header) else 256,
        "decoder": settings.decoder,
    }
    if _has_reports_on_cases(dataset) and not settings.model_fields_set & {
        "decoder",
        *_get_decoder_specific_options(),
    }:
        values["decoder"] = "transformer"  # it processes all tokens of a long text in parallel
    values |= get_decoder_class(values["decoder"]).defaults
    if _has_reports_on_cases(dataset):
        values["feature_dropout"] = 0.1
    if _has_few_reused_images(dataset):
        values |= {"feature_dropout": 0.7, "dropout": 0.3}
    return ModelConfig(
        **values | settings.get_explicit_options(ModelOptions),
        questions=header.task is QUESTIONS,
        views=max(len(record.views) for record in dataset.get_split("train")),
    )


def choose_schedule(
    settings: TrainSettings,
    model: ModelConfig | AdapterConfig,
    dataset: Dataset,
    is_warm_start: bool = False,
) -> Schedule:
    """Return the explicit hyperparameters, completed with defaults for the model and dataset.

    The constants were tuned on a dataset of 6,000 images.
    """
    header = dataset.header
    if isinstance(model, AdapterConfig):
        return _choose_adapter_schedule(settings, header)
    decoder = get_decoder_class(model.decoder)
    values: dict[str, Any] = {"monitor": header.task.monitors[0]}
    epoch_factor = 1 if settings.preset == STRONG_PRESET else decoder.epoch_factor
    values["batch_size"], values["epochs"] = _choose_batch_size_and_epochs(dataset, epoch_factor)
    if _has_few_reused_images(dataset):
        values["weight_decay"] = 0.5
    if _has_reports_on_cases(dataset) and settings.objective == "xe":
        values |= {"location_dropout": 0.5, "word_dropout": 0.1, "word_loss": 1.0}
    if settings.finetune_encoder:
        values |= {"epochs": max(2, values["epochs"] // 5), "lr": 5e-4}
    if settings.objective == "scst":
        values |= {"epochs": math.ceil(values["epochs"] / 2), "lr": 2e-4, "label_smoothing": 0.0}
    elif is_warm_start and not settings.finetune_encoder:
        values["epochs"] = max(3, int(0.4 * values["epochs"]))
    scst_fraction = Fraction() if is_warm_start else _choose_scst_fraction(settings, dataset)
    # Self-critical epochs are added to the cross-entropy epochs.
    values["epochs"] = round(values["epochs"] / (1 - scst_fraction))
    if scst_fraction and model.decoder == "soft" and not _is_large(header):
        values["epochs"] -= 1  # limits the default training time, at some cost in CIDEr-D
    values |= settings.get_explicit_options(Schedule)
    values.setdefault("scst_epochs", round(scst_fraction * values["epochs"]))
    needs_low_lr = decoder.needs_low_lr or model.cell == "rnn" or header.task is QUESTIONS
    lr = 2e-3 if needs_low_lr else 4e-3
    lr *= min(1.0, 256 / model.width) * min(1.0, math.sqrt(values["batch_size"] / 24))
    return _build_schedule({"lr": round(lr, 5)} | values)


def check_unchanged(config: RunConfig, settings: TrainSettings, cause: str) -> None:
    """Raise an error if an explicit setting differs from `config` or does not apply to it.

    `cause` is the flag that fixes the config, such as --resume.
    """
    fixed_values = config.model.model_dump() | config.schedule.model_dump()
    fixed_values |= config.recipe.model_dump(include={"image_size", "grid"})
    fixed_values["magnification"] = config.recipe.choice.magnification
    explicit_values = settings.get_explicit_options(TrainSettings)
    explicit_values.pop("preset", None)  # its values are already merged in
    explicit_values.pop("encoder_weights", None)  # any path is valid, since the hash is checked
    if "encoder" in explicit_values:
        fixed_values["encoder"] = _normalize_encoder_name(config.recipe.choice.encoder)
        explicit_values["encoder"] = _normalize_encoder_name(explicit_values["encoder"])
    if inapplicable_names := explicit_values.keys() - fixed_values.keys():
        raise UsageError(
            f"{format_flag(min(inapplicable_names))} does not apply to this kind of model."
        )
    changed = [
        f"{format_flag(name)} ({fixed_values[name]}, not {value})"
        for name, value in explicit_values.items()
        if fixed_values[name] != value
    ]
    if changed:
        raise CapcliError(
            f"{cause} cannot change {format_truncated_list(changed)}. Leave one of them out."
        )


def _choose_adapter_schedule(settings: TrainSettings, header: DatasetHeader) -> Schedule:
    """Return the hyperparameters for training LoRA adapters.

    A small dataset needs a higher learning rate and more epochs to change a pretrained model.
    """
    example_count = header.questions.get("train") or header.training_case_count
    values: dict[str, Any] = {
        "monitor": header.task.monitors[0],
        "batch_size": 4,
        "epochs": _clamp(round(math.sqrt(2000 / example_count)), 2, 6),
        "lr": round(1.6e-3 * math.sqrt(250 / _clamp(example_count, 250, 4000)), 5),
        "label_smoothing": 0.0,
    }
    if settings.objective == "scst":
        values |= {"epochs": 2, "lr": 2e-4}
    return _build_schedule(values | settings.get_explicit_options(Schedule))


def _build_schedule(values: dict[str, Any]) -> Schedule:
    schedule = Schedule(**{"patience": max(3, values["epochs"] // 2)} | values)
    if schedule.scst_epochs >= schedule.epochs:
        raise UsageError(
            f"--scst-epochs ({schedule.scst_epochs}) must be less than "
            f"the run's --epochs ({schedule.epochs})."
        )
    return schedule


def _choose_scst_fraction(settings: TrainSettings, dataset: Dataset) -> Fraction:
    """Return the default fraction of self-critical epochs for a model trained from scratch.

    The reward measures consensus, so it needs several reference captions per image.
    """
    header = dataset.header
    is_disabled = "objective" in settings.model_fields_set or (
        "scst_epochs" in settings.model_fields_set and not settings.scst_epochs
    )
    if is_disabled or header.task is QUESTIONS:
        return Fraction()
    if settings.preset == STRONG_PRESET:
        return Fraction(6, 13)
    has_consensus = header.captions["train"] >= max(20_000, 3 * header.training_case_count)
    return (
        Fraction(3, 10)
        if has_consensus and not has_long_texts(dataset.get_split("train"))
        else Fraction()
    )


def _get_decoder_specific_options() -> set[str]:
    return {
        name
        for decoder_name in DECODERS
        for name in get_decoder_class(decoder_name).specific_options
    }


def _has_reports_on_cases(dataset: Dataset) -> bool:
    """Return whether the dataset has long texts on bags or multi-view cases.

    On such data, an RNN would attend to many feature rows at each of many steps.
    """
    has_many_rows = dataset.header.recipes[0].is_bag or bool(dataset.header.cases)
    return has_many_rows and has_long_texts(dataset.get_split("train"))


def _is_large(header: DatasetHeader) -> bool:
    return header.captions["train"] > 100_000


def _has_few_reused_images(dataset: Dataset) -> bool:
    """Return whether few images each occur in many records, so that a model would memorize them."""
    view_count = sum(len(record.views) for record in dataset.get_split("train"))
    return dataset.header.images["train"] < min(5000, view_count / 5)


def _choose_batch_size_and_epochs(dataset: Dataset, epoch_factor: float) -> tuple[int, int]:
    header = dataset.header
    if header.task is QUESTIONS:
        question_count = header.questions["train"]
        return _clamp(question_count // 50, 4, 64), _clamp(
            round(1250 / math.sqrt(question_count)), 10, 30
        )
    if _is_large(header):
        return 48, round(10 * epoch_factor)
    caption_count = float(header.captions["train"])
    # A report counts as several captions.
    if has_long_texts(training := dataset.get_split("train")):
        caption_count *= compute_mean_text_bytes(training) / _TYPICAL_CAPTION_BYTES
    epochs = _clamp(round(7 * math.sqrt(30_000 / caption_count)), 7, 30)
    return _clamp(header.training_case_count // 25, 4, 24), round(epochs * epoch_factor)


def _clamp(value: int, low: int, high: int) -> int:
    return min(high, max(low, value))


def _normalize_encoder_name(encoder: str) -> str:
    if ":" in encoder:
        return EncoderChoice(encoder=encoder).strip_local_paths().encoder
    if "." in encoder:
        return encoder
    from capcli.features.encoders.from_timm import resolve_model_name  # timm is slow to import

    return resolve_model_name(encoder)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise CapcliError(f"Cannot read {path} as UTF-8 TOML: {error}.") from error
    values = {name.replace("-", "_").lower(): value for name, value in table.items()}
    if len(values) < len(table):
        raise UsageError(f"{path} has a duplicate setting under two spellings. Remove one.")
    if unknown := sorted(values.keys() - TrainSettings.model_fields.keys()):
        raise UsageError(
            f"Unknown settings in {path}: {format_truncated_list(unknown)}. "
            f"Known: {', '.join(sorted(TrainSettings.model_fields))}."
        )
    return values
