"""A frozen linear layer with a low-rank adapter (Hu et al. 2022): W x + (alpha / rank) B A x."""

import torch
from torch import Tensor, nn

ALPHA = 16


class LoRA(nn.Module):
    """An adapter that never modifies the frozen layer, so several adapters can share the layer."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen, self.scale = frozen, ALPHA / rank
        bound = frozen.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, frozen.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, in_features) to (rows, out_features)."""
        low_rank = nn.functional.linear(inputs, self.down)
        return torch.addmm(self.frozen(inputs), low_rank, self.up.T, alpha=self.scale)


def wrap_with_lora(frozen: nn.Linear, rank: int) -> nn.Module:
    """Return `frozen` with an adapter, or unchanged if `rank` is 0."""
    return LoRA(frozen, rank) if rank else frozen
