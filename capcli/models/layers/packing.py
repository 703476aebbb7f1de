"""Skip the computation for padding and for repeated tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from capcli.text.vocabulary import END, PAD

_ROW_MULTIPLE = 32


class Packing:
    """Converts between all positions and the retained positions, along the first axis.

    All positions are retained in an exported graph, and on an accelerator, where selecting
    positions would synchronize with the host.
    """

    def __init__(self, keep_mask: Tensor, exact: bool = False) -> None:
        self.keep_mask, self.index = keep_mask.flatten(), None
        self.size = self.count = keep_mask.numel()
        if keep_mask.is_cpu and not torch.compiler.is_exporting():
            if not exact:
                # oneDNN compiles a kernel per shape, so retain some padding to round the count up.
                count = int(keep_mask.sum())
                padding_count = -count % max(8, 2 ** count.bit_length() // 32)
                self.keep_mask = self.keep_mask | ((~self.keep_mask).cumsum(0) <= padding_count)
            if not self.keep_mask.all():
                self.index = self.keep_mask.nonzero()[:, 0]
                self.count = len(self.index)

    @classmethod
    def from_tokens(cls, tokens: Tensor) -> Packing:
        """Retain the positions that have a target: all except the end token and padding."""
        return cls((tokens != PAD) & (tokens != END))

    def pack(self, values: Tensor) -> Tensor:
        return values if self.index is None else values.index_select(0, self.index)

    def unpack(self, values: Tensor) -> Tensor:
        """Restore all positions, with zeros at those that were not retained."""
        if self.index is None:
            return values
        return values.new_zeros(self.size, *values.shape[1:]).index_copy_(0, self.index, values)


class TimeMajorPacking:
    """Packs the positions (N, T) at which an RNN has an input token, in time-step order."""

    def __init__(self, tokens: Tensor) -> None:
        time_major = tokens.flatten(0, -2).T
        self._shape, self.steps = time_major.shape, [Packing.from_tokens(row) for row in time_major]
        self._all_steps = Packing(torch.cat([step.keep_mask for step in self.steps]), exact=True)
        self.tokens = self._all_steps.pack(time_major.flatten())

    def pack(self, values: Tensor) -> Tensor:
        """Pack (N, T, H) to (positions, H)."""
        return self._all_steps.pack(values.transpose(0, 1).flatten(0, 1))

    def split(self, packed: Tensor) -> tuple[Tensor, ...]:
        """Split (positions, H) into one tensor per time step."""
        return packed.split([step.count for step in self.steps])

    def unpack(self, packed: Tensor) -> Tensor:
        """Unpack (positions, H) to (N, T, H)."""
        return self._all_steps.unpack(packed).unflatten(0, self._shape).transpose(0, 1)


def apply_to_unique_tokens(
    layer: Callable[[Tensor], Tensor], embeddings: Tensor, tokens: Tensor
) -> Tensor:
    """Compute `layer(embeddings)`, for `embeddings` (N, H), once per unique id in `tokens` (N).

    In training, all occurrences of a token therefore share one dropout mask.
    """
    if not tokens.is_cpu or torch.compiler.is_exporting() or len(tokens) <= _ROW_MULTIPLE:
        return layer(embeddings)
    unique_tokens, inverse_indices = tokens.unique(return_inverse=True)
    rows = tokens.new_zeros(len(unique_tokens) + -len(unique_tokens) % _ROW_MULTIPLE)
    rows.scatter_reduce_(0, inverse_indices, torch.arange(len(tokens)), "amax")
    return layer(embeddings.index_select(0, rows)).index_select(0, inverse_indices)
