"""Dropout with faster mask generation on the CPU."""

import torch
from torch import Tensor, nn


def apply_dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """Apply dropout, with the semantics of `torch.nn.functional.dropout`.

    On the CPU, sampling the mask dominates the cost, so each 64-bit random integer serves four
    values.
    """
    if not (training and rate and values.is_cpu):
        return nn.functional.dropout(values, rate, training)
    bits = torch.empty(values.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
    keep_mask = bits.view(torch.int16).view(values.shape) >= int(rate * 2**16) - 2**15
    return values * keep_mask.to(values.dtype).div_(1 - rate)
