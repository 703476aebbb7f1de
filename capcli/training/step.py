"""One optimization step, which never synchronizes with the device."""

import torch
from torch import Tensor, nn

from capcli.config.training import Schedule
from capcli.runtime.device import Runtime
from capcli.runtime.process_group import ProcessGroup
from capcli.training.ema import EMA
from capcli.training.loader import Batch
from capcli.training.objectives.base import Objective

_WARMUP_FRACTION = 0.05
_MAX_SCST_PHASE_LR = 4e-4  # for self-critical epochs that follow cross-entropy


class TrainStep:
    """Runs the forward and backward passes, gradient clipping and AdamW with its LR schedule."""

    def __init__(
        self,
        objective: Objective,
        schedule: Schedule,
        runtime: Runtime,
        process_group: ProcessGroup,
    ) -> None:
        self.objective = objective.to(runtime.device)
        self._schedule, self.runtime = schedule, runtime
        self.optimizer = torch.optim.AdamW(
            objective.build_parameter_groups(),
            betas=(0.9, 0.98),
            weight_decay=schedule.weight_decay,
            fused=True,
        )
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.parameter_count = sum(parameter.numel() for parameter in self.parameters)
        self.ema = EMA(self.parameters)
        self._forward: nn.Module = objective
        if process_group.world_size > 1:
            self._forward = nn.parallel.DistributedDataParallel(
                objective, find_unused_parameters=bool(schedule.word_loss and schedule.scst_epochs)
            )

    def __call__(self, batch: Batch, progress: float) -> Tensor:
        """Train on `batch`, at `progress` (0 to 1) through the run.

        Return a tensor (2): the objective's weighted metric, and the gradient norm before clipping.
        """
        self.optimizer.zero_grad()
        with self.runtime.autocast():
            loss, metric = self._forward(batch, progress)
        (loss * batch.weight).backward()
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, self._schedule.clip)
        # In each phase, a linear warmup and then a linear decay to zero.
        objective, phase_progress = self._schedule.get_phase(progress)
        lr_factor = min(
            phase_progress / _WARMUP_FRACTION, (1 - phase_progress) / (1 - _WARMUP_FRACTION)
        )
        peak_lr = self._schedule.lr
        if objective != self._schedule.objective:
            peak_lr = min(peak_lr / 5, _MAX_SCST_PHASE_LR)
        for group in self.optimizer.param_groups:
            group["lr"] = peak_lr * lr_factor * group["lr_scale"]
        self.optimizer.step()
        return torch.stack([metric.detach().float() * batch.weight, gradient_norm])
