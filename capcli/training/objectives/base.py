"""The interface of training objectives."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from capcli.training.loader import Batch, TensorContainer


class Objective[Loaded: TensorContainer](nn.Module, ABC):
    """A module that owns the decoder and returns the loss."""

    @abstractmethod
    def forward(self, batch: Batch[Loaded], progress: float) -> tuple[Tensor, Tensor]:
        """Compute the loss of a batch.

        Args:
            batch: This rank's inputs and target captions.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            Two scalars: the loss per token, and the metric that the history records.
        """

    def build_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups. `lr_scale` multiplies the learning rate."""
        return build_weight_decay_groups(
            [p for p in self.parameters() if p.requires_grad], lr_scale=1
        )

    def get_tuned_encoder_parameters(self) -> dict[str, nn.Parameter]:
        """Return the encoder parameters that this objective trains, by name."""
        return {}


def build_weight_decay_groups(
    parameters: list[nn.Parameter], **settings: float
) -> list[dict[str, Any]]:
    """Return two parameter groups: matrices, and vectors and scalars without weight decay."""
    return [
        settings | {"params": [p for p in parameters if p.ndim > 1]},
        settings | {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0},
    ]
