"""The options of `train`, and a run's resolved config."""

from typing import Annotated, Any, Literal

from pydantic import Field

from capcli.config.general import DatasetName, RuntimeOptions
from capcli.config.model import (
    DATASET_DEPENDENT_DEFAULT,
    AdapterConfig,
    AdapterOptions,
    ModelConfig,
    ModelOptions,
)
from capcli.config.options import FrozenModel, Help, Options, PathLike
from capcli.config.recipe import EncoderChoice, Precision, Recipe
from capcli.config.task import CAPTIONS, QUESTIONS

RUN_FORMAT_VERSION = 3
_REPORT_REGULARIZATION_DEFAULT = "0, except for reports on cases"
CROSS_ENTROPY_OPTIONS = (
    "label_smoothing",
    "scheduled_sampling",
    "location_dropout",
    "word_dropout",
    "word_loss",
    "scst_epochs",
)

STRONG_PRESET = "strong"
PRESETS: dict[str, dict[str, Any]] = {
    STRONG_PRESET: {
        "encoder": "hf:google/siglip2-base-patch16-224",
        "grid": 7,
        "decoder": "transformer",
        "feature_dropout": 0.0,
    },
    "show-attend-tell": {
        "encoder": "vgg16.tv_in1k",
        "grid": 14,
        "decoder": "soft",
        "doubly_stochastic": 0.33,
        "objective": "xe",
        "label_smoothing": 0.0,
        "monitor": "BLEU-4",
    },
    "show-and-tell": {
        "decoder": "show-and-tell",
        "width": 512,
        "objective": "xe",
        "label_smoothing": 0.0,
        "monitor": "BLEU-4",
    },
}


class Schedule(Options):
    """Training hyperparameters: the objective, the optimizer, regularization and early stopping."""

    panel = "Schedule"

    objective: Annotated[
        Literal["xe", "scst"],
        Help(
            "Training objective: xe is cross-entropy, scst is self-critical sequence training "
            "(reinforcement learning) with CIDEr-D as the reward.",
            "xe, then any --scst-epochs",
        ),
    ] = "xe"
    finetune_encoder: Annotated[
        bool, Help("Also fine-tune the last stages of the encoder. Requires --from.")
    ] = False
    epochs: Annotated[
        int, Help("Maximum number of training epochs.", DATASET_DEPENDENT_DEFAULT), Field(ge=1)
    ] = 7
    scst_epochs: Annotated[
        int,
        Help(
            "Number of final epochs that use self-critical training. They count toward --epochs.",
            DATASET_DEPENDENT_DEFAULT,
        ),
        Field(ge=0),
    ] = 0
    batch_size: Annotated[
        int, Help("Batch size: images per training step.", DATASET_DEPENDENT_DEFAULT), Field(ge=1)
    ] = 24
    lr: Annotated[
        float,
        Help(
            "Peak learning rate, between a linear warmup and a linear decay.",
            DATASET_DEPENDENT_DEFAULT,
        ),
        Field(gt=0),
    ] = 4e-3
    weight_decay: Annotated[float, Help("Weight decay of the AdamW optimizer."), Field(ge=0)] = 0.1
    clip: Annotated[
        float, Help("Gradient clipping threshold: the maximum gradient norm."), Field(gt=0)
    ] = 1.0
    label_smoothing: Annotated[
        float,
        Help(
            "Label smoothing: the fraction of the target probability that is spread over all "
            "tokens."
        ),
        Field(ge=0, lt=1),
    ] = 0.1
    scheduled_sampling: Annotated[
        float,
        Help(
            "Final rate of scheduled sampling, which replaces input tokens with the model's "
            "samples. The rate rises linearly from 0."
        ),
        Field(ge=0, le=1),
    ] = 0.0
    location_dropout: Annotated[
        float,
        Help(
            "Dropout rate of feature locations (grid cells or bag rows).",
            _REPORT_REGULARIZATION_DEFAULT,
        ),
        Field(ge=0, lt=1),
    ] = 0.0
    word_dropout: Annotated[
        float,
        Help(
            "Fraction of decoder input tokens that are replaced with the unknown token.",
            _REPORT_REGULARIZATION_DEFAULT,
        ),
        Field(ge=0, lt=1),
    ] = 0.0
    word_loss: Annotated[
        float,
        Help(
            "Weight of the auxiliary bag-of-words loss, which predicts a text's words from the "
            "image alone.",
            _REPORT_REGULARIZATION_DEFAULT,
        ),
        Field(ge=0),
    ] = 0.0
    monitor: Annotated[
        str,
        Help(
            "Validation metric for selecting the best epoch and for early stopping.",
            "CIDEr-D or accuracy",
            choices=CAPTIONS.monitors + QUESTIONS.monitors,
        ),
    ] = "CIDEr-D"
    patience: Annotated[
        int,
        Help(
            "Early stopping: stop after this many epochs without improvement in --monitor.",
            "half the epochs",
        ),
        Field(ge=1),
    ] = 3
    seed: Annotated[
        int,
        Help("Random seed for weight initialization, batch order and dropout."),
        Field(ge=0, lt=2**63),
    ] = 0

    def get_phase(self, progress: float) -> tuple[str, float]:
        """Return the objective at `progress` (0 to 1) and the completed fraction of its phase."""
        phase_boundary = 1 - self.scst_epochs / self.epochs
        if progress < phase_boundary or not self.scst_epochs:
            return self.objective, progress / phase_boundary
        return "scst", (progress - phase_boundary) / (1 - phase_boundary)

    def get_metric_name(self, completed_epochs: int) -> str:
        """Return the name of the training metric that the next epoch reports."""
        objective, _ = self.get_phase((completed_epochs + 0.5) / self.epochs)
        return "reward" if objective == "scst" else "loss"


class PresetOptions(Options):
    panel = "Run"

    preset: Annotated[
        str | None,
        Help(
            "Hyperparameter preset: strong is the highest-scoring configuration, and the others "
            "follow the papers of those names.",
            choices=PRESETS,
        ),
    ] = None


class TrainSettings(PresetOptions, AdapterOptions, ModelOptions, EncoderChoice, Schedule):
    """The options that flags, a TOML file or a preset can set."""


class TrainOptions(TrainSettings, RuntimeOptions):
    """All keywords of `train`."""

    panel = "Run"

    dataset: DatasetName = Field(default=None, kw_only=False)
    name: Annotated[str | None, Help("Run name.", "DATASET-DECODER")] = None
    config: Annotated[
        PathLike | None, Help("TOML configuration file with these options. Flags override it.")
    ] = None
    start_from: Annotated[
        PathLike | None,
        Help(
            "Initial model for a warm start or fine-tuning: a run name, a model file, starter or "
            "hf:NAME.",
            flags=("--from",),
            cli_type=str,
        ),
    ] = None
    seeds: Annotated[
        int | None,
        Help("Number of runs to train, with consecutive random seeds starting at --seed."),
        Field(ge=1, le=100),
    ] = None
    resume: Annotated[
        bool,
        Help("Resume an interrupted command from its last checkpoint, including all its seeds."),
    ] = False
    overwrite: Annotated[bool, Help("Overwrite the existing run with this name.")] = False


class RunConfig(FrozenModel):
    """A run's config.json."""

    format_version: int = RUN_FORMAT_VERSION
    dataset: str
    fingerprint: str
    recipe: Recipe
    model: ModelConfig | AdapterConfig
    schedule: Schedule
    start: str | None = None  # the initial model of a warm start: a file or hf:NAME
    chooses_epoch: bool = True  # whether validation selects the saved epoch, instead of the last
    # The defaults of the remaining fields are those of runs from format versions 1 and 2.
    precision: Precision | None = None  # compute precision during training
    seeds: tuple[int, ...] = ()  # all seeds of the `--seeds` command that created the run
    filters_vocabulary: bool = False  # whether private tokens are spelled from pieces
    finished: bool | None = None  # read it through `Run.is_finished`

    def copy_for_seed(self, seed: int, seeds: tuple[int, ...]) -> RunConfig:
        """Return the config of an unfinished run with `seed`, one of a command's `seeds`."""
        schedule = self.schedule.model_copy(update={"seed": seed})
        return self.model_copy(update={"schedule": schedule, "seeds": seeds, "finished": False})

    def dump_hyperparameters(self) -> dict[str, Any]:
        """Return the fields that determine the result, except for the seed."""
        excluded: dict[str, Any] = dict.fromkeys(["format_version", "seeds", "finished"], True)
        return self.model_dump(exclude=excluded | {"schedule": {"seed"}})
