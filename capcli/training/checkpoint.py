"""Checkpoints: the weights, optimizer state, EMA and RNG states that make resuming exact."""

from pathlib import Path
from typing import Any

import torch

from capcli.errors import CapcliError
from capcli.models.decoders.interface import get_trainable_state
from capcli.models.tensor_file import read_tensors, write_tensors
from capcli.runtime.process_group import ProcessGroup
from capcli.training.step import TrainStep
from capcli.workspace.run import TrainingProgress


def save_checkpoint(
    path: Path, progress: TrainingProgress, step: TrainStep, process_group: ProcessGroup
) -> None:
    tensors = {
        f"model/{name}": tensor for name, tensor in get_trainable_state(step.objective).items()
    }
    for index, moments in step.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
    tensors |= {f"average/{index}": value for index, value in enumerate(step.ema.values)}
    rng_modules = _get_rng_modules(step, process_group)
    for states in process_group.gather(
        lambda: {name: module.get_rng_state().numpy() for name, module in rng_modules.items()}
    ):
        tensors |= {name: torch.from_numpy(state) for name, state in states.items()}
    process_group.run_on_main(lambda: write_tensors(path, "state", progress.to_header(), tensors))


def load_checkpoint(path: Path, step: TrainStep, process_group: ProcessGroup) -> TrainingProgress:
    fields, tensors = read_tensors(path, "state")
    weights = step.objective.state_dict()
    moments: dict[int, dict[str, torch.Tensor]] = {}
    rng_modules = _get_rng_modules(step, process_group)
    for name, tensor in tensors.items():
        match name.split("/"):
            case ["model", key]:
                weights[key] = tensor
            case ["optimizer", index, key]:
                moments.setdefault(int(index), {})[key] = tensor
            case ["average", index]:
                step.ema.values[int(index)].copy_(tensor)
            case _ if name in rng_modules:
                rng_modules[name].set_rng_state(tensor)
    try:
        step.objective.load_state_dict(weights)
    except RuntimeError as error:
        raise CapcliError(
            f"{path} does not match the run's model and dataset. Repeat the original command with "
            "--overwrite in place of --resume."
        ) from error
    step.optimizer.load_state_dict(step.optimizer.state_dict() | {"state": moments})
    return TrainingProgress.model_validate(fields)


def _get_rng_modules(step: TrainStep, process_group: ProcessGroup) -> dict[str, Any]:
    suffix = "" if process_group.is_main else f"/{process_group.rank}"
    return {
        f"random/{name}{suffix}": module for name, module in step.runtime.get_rng_modules().items()
    }
