"""Batched decoder inputs, and padded captions for training and scoring."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capcli.text.vocabulary import END, PAD, START


class Inputs(NamedTuple):
    """A batch of images or cases, in the form that a decoder consumes."""

    features: Tensor  # (B, L, D)
    mask: Tensor | None = None  # (B, L), False where a location is padding
    pooled: Tensor | None = None  # (B, D) or (B, views, D), the encoder's pooled token
    prompt: Tensor | None = None  # (B, T), the tokens of a question or prompt
    views: Tensor | None = None  # (B, L), each location's view index within its case

    @classmethod
    def from_rows(cls, rows: Tensor, pooled: bool, prompt: Tensor | None = None) -> Inputs:
        """Build inputs from stored rows. If `pooled`, each image's last row is its pooled token."""
        if pooled:
            return cls(rows[:, :-1], None, rows[:, -1], prompt)
        return cls(rows, prompt=prompt)

    def map(self, transform: Callable[[Tensor], Tensor]) -> Inputs:
        """Apply `transform` to each field that is not None."""
        features, *optional_fields = self
        return Inputs(
            transform(features),
            *(None if value is None else transform(value) for value in optional_fields),
        )


class PaddedCaptions(NamedTuple):
    """Token ids of shape (B, K, T). An image with fewer than K captions has all-padding rows."""

    tokens: Tensor  # decoder input, beginning with the start token
    targets: Tensor  # the next token at each position

    @classmethod
    def from_tokens(
        cls,
        captions_per_image: Sequence[Sequence[Sequence[int]]],
        device: torch.device | str = "cpu",
    ) -> PaddedCaptions:
        """Add start and end tokens to each image's captions, and pad them to a common shape."""
        max_length = max(map(len, chain.from_iterable(captions_per_image)))
        tokens = np.full(
            (len(captions_per_image), max(map(len, captions_per_image)), max_length + 2), PAD
        )
        for rows, captions in zip(tokens, captions_per_image, strict=True):
            for row, caption in zip(rows, captions, strict=False):
                row[: len(caption) + 2] = START, *caption, END
        padded = torch.from_numpy(tokens).to(device)
        return cls(padded[..., :-1], padded[..., 1:])

    @property
    def mask(self) -> Tensor:
        """(B, K, T), False where the target is padding."""
        return self.targets != PAD


def pad_prompts(prompts: Sequence[Sequence[int]]) -> Tensor:
    """Append the end token to each prompt, and pad the prompts to shape (B, T)."""
    return PaddedCaptions.from_tokens([[prompt] for prompt in prompts]).targets[:, 0]
