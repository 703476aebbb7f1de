"""The training loop: epochs, validation and checkpoints."""

import time

import numpy as np
import torch
from torch import Tensor

from capcli.config.training import RunConfig
from capcli.errors import CapcliError
from capcli.models.model_file import Model, ModelHeader
from capcli.progress import Reporter
from capcli.runtime.process_group import ProcessGroup
from capcli.training.checkpoint import load_checkpoint, save_checkpoint
from capcli.training.loader import BatchLoader
from capcli.training.step import TrainStep
from capcli.training.validation import Validator
from capcli.workspace.run import EpochRecord, EpochTotals, Run, TrainingProgress

CHECKPOINT_INTERVAL_SECONDS = 60
# Reading step results synchronizes with the device and with the other ranks.
_STEPS_BETWEEN_SYNCS = {"cpu": 1, "mps": 10, "cuda": 50}


class Trainer:
    """Runs the training schedule, and writes checkpoints, history and the best model."""

    def __init__(
        self,
        run: Run,
        config: RunConfig,
        model: Model,
        step: TrainStep,
        loader: BatchLoader,
        validator: Validator,
        process_group: ProcessGroup,
        reporter: Reporter,
        validates_initial_model: bool,
    ) -> None:
        self.run, self.config, self.schedule = run, config, config.schedule
        self.model, self.step, self.loader, self.validator = model, step, loader, validator
        self.process_group, self.reporter = process_group, reporter
        self.validates_initial_model = validates_initial_model
        self.progress = TrainingProgress(parameter_count=step.parameter_count)

    def fit(self) -> TrainingProgress:
        """Train from the last checkpoint, if any, until the last epoch or early stopping."""
        self._restore_or_initialize()
        schedule, progress = self.schedule, self.progress
        while not progress.is_complete(self.config):
            completed_epochs = len(progress.history)
            self._train_epoch(completed_epochs)
            self._check_weights()
            with self.step.ema.use_averaged_weights():
                self._validate_epoch(completed_epochs + 1)
            self._save_progress()
            self.reporter.epoch(progress.history[-1].to_history_entry())
        if len(progress.history) < schedule.epochs:
            self.reporter.note(
                f"Stopping early: no improvement in {schedule.monitor} "
                f"for {schedule.patience} epochs."
            )
        return progress

    def _restore_or_initialize(self) -> None:
        if self.process_group.run_on_main(self.run.checkpoint_path.exists):
            self.progress = load_checkpoint(self.run.checkpoint_path, self.step, self.process_group)
            if self.progress.best:
                self.process_group.run_on_main(lambda: check_saved_model(self.run))
        elif self.config.start:
            if self.validates_initial_model:  # it is retained if no epoch improves on it
                self.progress.start = self.validator(self.model)
            self.process_group.run_on_main(lambda: self.model.save(self.run.model_path))
        self._save_progress()
        for epoch in self.progress.history:
            self.reporter.epoch(epoch.to_history_entry())

    def _train_epoch(self, completed_epochs: int) -> None:
        schedule, totals = self.schedule, self.progress.totals
        batches = self.loader.training_set.plan_epoch(
            schedule.batch_size, schedule.seed, completed_epochs
        )
        step_count, sync_interval = len(batches), _STEPS_BETWEEN_SYNCS[self.loader.device.type]
        self.step.objective.train()
        pending_results: list[Tensor] = []
        with self.reporter.task(
            f"Epoch {completed_epochs + 1}/{schedule.epochs}", step_count
        ) as advance:
            advance(totals.steps)
            start_time = time.perf_counter()
            for batch in self.loader.iterate_batches(batches[totals.steps :]):
                run_progress = (
                    completed_epochs + (totals.steps + 0.5) / step_count
                ) / schedule.epochs
                pending_results.append(self.step(batch, run_progress))
                self.step.ema.update(completed_epochs * step_count + totals.steps)
                totals.steps += 1
                totals.captions += batch.caption_count
                if len(pending_results) >= sync_interval or totals.steps == step_count:
                    is_checkpoint_due = self._accumulate_step_results(pending_results)
                    totals.seconds += time.perf_counter() - start_time
                    advance(len(pending_results))
                    pending_results.clear()
                    if is_checkpoint_due:
                        self._save_progress()
                    start_time = time.perf_counter()

    def _accumulate_step_results(self, pending_results: list[Tensor]) -> bool:
        """Add step results to the epoch totals. Return whether a checkpoint is due on any rank."""
        totals, local_results = self.progress.totals, torch.stack(pending_results).tolist()
        is_due = time.monotonic() - self._saved_at > CHECKPOINT_INTERVAL_SECONDS
        results, is_due_by_rank = zip(
            *self.process_group.gather(lambda: (local_results, is_due)), strict=True
        )
        metrics, norms = np.mean(results, 0).T
        if not np.isfinite([metrics, norms]).all():
            raise self._create_divergence_error()
        totals.loss += float(metrics.sum())
        totals.gradient_norm += float(norms.sum())
        totals.largest_gradient_norm = max(totals.largest_gradient_norm, float(norms.max()))
        totals.clipped += int((norms > self.schedule.clip).sum())
        metric_name = self.schedule.get_metric_name(len(self.progress.history))
        self.reporter.status(f"{metric_name} {totals.loss / totals.steps:.3f}")
        return any(is_due_by_rank)

    def _validate_epoch(self, epoch_number: int) -> None:
        """Validate, append the epoch to the history, and save the model if it is selected."""
        progress, totals = self.progress, self.progress.totals
        epoch = EpochRecord(
            epoch=epoch_number,
            gradient_norm=totals.gradient_norm / totals.steps,
            largest_gradient_norm=totals.largest_gradient_norm,
            clipped_share=totals.clipped / totals.steps,
            captions=totals.captions,
            train_seconds=totals.seconds,
            **{
                self.schedule.get_metric_name(epoch_number - 1): totals.loss / totals.steps,
                **dict(self.validator(self.model)),
            },
        )
        progress.history.append(epoch)
        progress.totals = EpochTotals()
        best, monitor = progress.best if self.config.chooses_epoch else None, self.schedule.monitor
        if best is None or epoch.get_selection_score(monitor) > best.get_selection_score(monitor):
            progress.best_epoch = epoch_number
            self.process_group.run_on_main(lambda: self.model.save(self.run.model_path))

    def _save_progress(self) -> None:
        self._check_weights()
        save_checkpoint(self.run.checkpoint_path, self.progress, self.step, self.process_group)
        self.process_group.run_on_main(lambda: self.run.write_history(self.progress.history))
        self._saved_at = time.monotonic()

    def _check_weights(self) -> None:
        # Weights this large are still finite, but their products are not.
        if not all(parameter.detach().abs().max() < 1e9 for parameter in self.step.parameters):
            raise self._create_divergence_error()

    def _create_divergence_error(self) -> CapcliError:
        return CapcliError(
            f"Training diverged in epoch {len(self.progress.history) + 1}: the loss is becoming "
            f"NaN or infinite. The last valid checkpoint is in {self.run.directory}. "
            "Train again with a lower --lr and --overwrite."
        )


def check_saved_model(run: Run) -> None:
    """Raise `CapcliError` for a missing or damaged model file, which resuming may not rewrite."""
    if not run.model_path.exists():
        raise CapcliError(
            f"{run.model_path} is missing. Restore it, or repeat the original command with "
            "--overwrite in place of --resume."
        )
    ModelHeader.read(run.model_path)
