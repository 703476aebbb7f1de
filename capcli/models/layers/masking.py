"""Exclude padding locations from attention and from averages."""

import torch
from torch import Tensor


def mask_padding(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Mask `scores` (B, ..., L) so that softmax gives zero weight where `mask` (B, L) is False."""
    if mask is None:
        return scores
    padding = ~mask.view(len(mask), *[1] * (scores.ndim - 2), -1)
    return scores.masked_fill(padding, torch.finfo(scores.dtype).min)  # -inf * 0 would be NaN


def average_locations(grid: Tensor, mask: Tensor | None) -> Tensor:
    """Average `grid` (B, L, H) over the locations where `mask` is True, giving (B, H)."""
    if mask is None:
        return grid.mean(1)
    return (grid * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
