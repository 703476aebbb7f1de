"""A run directory, and typed access to its config, history and training progress."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from capcli.config.options import FrozenModel
from capcli.config.training import RUN_FORMAT_VERSION, RunConfig
from capcli.errors import DamagedFileError, summarize_error
from capcli.workspace.files import check_format_version, write_atomically


class ValidationResult(FrozenModel):
    validation: dict[str, float | None]  # score by metric name; None if the metric is undefined
    commonest_caption_share: float

    def get_selection_score(self, monitor: str) -> tuple[float, float]:
        """Return the `monitor` score, then ROUGE-L to break ties.

        CIDEr-D is undefined on one image, and 0 if all images share one text.
        """
        return self.validation[monitor] or 0, self.validation.get("ROUGE-L") or 0


class EpochRecord(ValidationResult):
    """One line of a run's history.jsonl. docs/storage-formats.md describes its fields."""

    epoch: int
    loss: float | None = None
    reward: float | None = None  # replaces `loss` in a self-critical epoch
    gradient_norm: float
    largest_gradient_norm: float
    clipped_share: float
    captions: int
    train_seconds: float

    def to_history_entry(self) -> dict[str, Any]:
        return {"epoch": self.epoch} | self.model_dump(exclude_unset=True)


@dataclass
class EpochTotals:
    """Sums over the steps taken so far in the current epoch."""

    steps: int = 0
    captions: int = 0
    seconds: float = 0
    loss: float = 0  # or the metric that the objective reports instead, such as the reward
    gradient_norm: float = 0
    largest_gradient_norm: float = 0
    clipped: int = 0


class TrainingProgress(BaseModel):
    """The progress of a run, stored in the header of its checkpoint."""

    history: list[EpochRecord] = []
    totals: EpochTotals = Field(default_factory=EpochTotals, alias="tally")
    best_epoch: int = 0  # epoch of the saved model; 0 is the initial model
    start: ValidationResult | None = None  # validation of the initial model in a warm start
    parameter_count: int = 0  # of trained parameters; 0 before format version 3

    @property
    def best(self) -> ValidationResult | None:
        """The validation result of the saved model, or None if no model has been saved."""
        return self.history[self.best_epoch - 1] if self.best_epoch else self.start

    def is_complete(self, config: RunConfig) -> bool:
        """Return whether the last epoch has ended or early stopping applies."""
        epoch_count, schedule = len(self.history), config.schedule
        stops_early = config.chooses_epoch and epoch_count - self.best_epoch >= schedule.patience
        return stops_early or epoch_count >= schedule.epochs

    def to_header(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True) | {
            "history": [epoch.to_history_entry() for epoch in self.history]
        }


@dataclass(frozen=True)
class Run:
    """The directory of one training run."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def model_path(self) -> Path:
        return self.directory / "model.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "state.safetensors"

    @property
    def config_path(self) -> Path:
        return self.directory / "config.json"

    @property
    def history_path(self) -> Path:
        return self.directory / "history.jsonl"

    @property
    def plot_path(self) -> Path:
        return self.directory / "training.png"

    @property
    def prediction_cache_directory(self) -> Path:
        """The directory in which `compare` caches decoded texts."""
        return self.directory / "decoded"

    @property
    def files(self) -> tuple[Path, ...]:
        return (
            self.model_path,
            self.config_path,
            self.history_path,
            self.plot_path,
            self.checkpoint_path,
        )

    @property
    def replacement(self) -> Run:
        """The staging run for `--overwrite`, which preserves this run until training ends."""
        return Run(self.directory / ".replacement" / self.name)

    @property
    def latest(self) -> Run:
        """The unfinished `replacement` if there is one, otherwise this run."""
        return self.replacement if self.replacement.config_path.exists() else self

    @classmethod
    def from_model_path(cls, model_path: Path) -> Run | None:
        """Return the run that contains `model_path`, or None if it is not a run's model file."""
        return cls(model_path.parent) if model_path == cls(model_path.parent).model_path else None

    def read_config(self) -> RunConfig:
        try:
            fields = json.loads(self.config_path.read_bytes())
            check_format_version(self.config_path, fields["format_version"], RUN_FORMAT_VERSION)
            return RunConfig.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{self.config_path} is damaged: {summarize_error(error)}"
            ) from error

    def write_config(self, config: RunConfig) -> None:
        current_config = config.model_copy(update={"format_version": RUN_FORMAT_VERSION})
        write_atomically(self.config_path, current_config.model_dump_json(indent=2))

    def read_history(self) -> list[EpochRecord]:
        try:
            lines = (
                self.history_path.read_bytes().splitlines() if self.history_path.exists() else []
            )
            return [EpochRecord.model_validate_json(line) for line in lines]
        except ValueError as error:
            raise DamagedFileError(
                f"{self.history_path} is damaged: {summarize_error(error)}"
            ) from error

    def write_history(self, history: Sequence[EpochRecord]) -> None:
        write_atomically(
            self.history_path,
            "".join(f"{json.dumps(epoch.to_history_entry())}\n" for epoch in history),
        )

    def read_progress(self) -> TrainingProgress:
        """Read the checkpoint's header without torch, or reconstruct it from the history."""
        try:
            with safe_open(self.checkpoint_path, "np") as file:
                return TrainingProgress.model_validate_json(file.metadata()["state"])
        except OSError, SafetensorError, KeyError, TypeError, ValueError:
            config, history = self.read_config(), self.read_history()
        scores = [epoch.get_selection_score(config.schedule.monitor) for epoch in history]
        best_epoch = scores.index(max(scores)) + 1 if scores and config.chooses_epoch else None
        return TrainingProgress(history=history, best_epoch=best_epoch or len(history))

    def is_finished(self) -> bool:
        """Return whether training ran to its end, ignoring any unfinished `replacement`."""
        if not (self.model_path.exists() and self.config_path.exists()):
            return self.model_path.exists()
        config = self.read_config()
        if config.finished is not None:
            return config.finished
        # Older runs have no `finished` field. They wrote the history from the first step, and
        # the plot last.
        if self.plot_path.exists() or not (
            self.history_path.exists() or self.checkpoint_path.exists()
        ):
            return True
        return self.read_progress().is_complete(config)
