"""A pre-norm transformer decoder (Vaswani et al. 2017) with a key/value cache.

With attention(q, k, v) = softmax(q k^T / sqrt(d)) v, each block updates the token states x:

    x += causal self-attention over the tokens
    x += cross-attention over the image's locations
    x += MLP(x)
"""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import Context, DecoderOutput, State
from capcli.models.inputs import Inputs
from capcli.models.layers.masking import average_locations, mask_padding
from capcli.models.layers.packing import Packing


class Transformer(ScratchDecoder):
    defaults: ClassVar = {"layers": 2, "dropout": 0.15, "feature_dropout": 0.3}
    epoch_factor = 1.3
    needs_low_lr = True

    def build_layers(self, width: int) -> None:
        self.head_count = math.gcd(width, max(2, width // 64))
        self.blocks = nn.ModuleList(
            TransformerBlock(width, self.head_count) for _ in range(self.config.layers)
        )
        self.memory = nn.Linear(width, 2 * width * self.config.layers)
        self.norm = nn.LayerNorm(width)
        self.summary = nn.Linear(width, width)
        # Without this projection, tied embeddings would initially predict the input token.
        self.output = nn.Linear(width, width)

    def init_state(self, inputs: Inputs) -> tuple[Context, State]:
        """Return per-layer keys and values: the grid's as context, and an empty cache as state."""
        grid = self.project_features(inputs)
        parts = self.memory(grid).chunk(2 * len(self.blocks), -1)
        memory = tuple(_split_heads(part, self.head_count).contiguous() for part in parts)
        # Added to every token.
        summary = self.summary(average_locations(grid, inputs.mask))[:, None, None]
        return (*memory, summary, inputs.mask), tuple(part[:, :, :0] for part in memory)

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        *memory, summary, mask = context
        past_length, length = state[0].shape[2], tokens.shape[2]
        positions = torch.arange(past_length + length, device=tokens.device)
        future_mask = positions > positions[past_length:, None] if length > 1 else None
        hidden = self.embed(tokens) + _encode_positions(positions[past_length:], self.config.width)
        # Scale the input down, so that it does not dominate the residual stream.
        hidden = hidden.view(*tokens.shape, -1) / 2 + summary
        packing = Packing.from_tokens(tokens)
        hidden = packing.pack(hidden.flatten(0, 2))
        cache: State = ()
        attention = []
        for i, block in enumerate(self.blocks):
            layer_slice = slice(2 * i, 2 * i + 2)
            hidden, layer_cache, weights = block(
                hidden,
                packing,
                memory[layer_slice],
                mask,
                state[layer_slice],
                future_mask,
                self.apply_dropout,
            )
            cache += layer_cache
            attention.append(weights.detach().mean(1))
        outputs = packing.unpack(self.output(self.norm(hidden))).view(*tokens.shape, -1)
        return DecoderOutput(outputs, cache, torch.stack(attention).mean(0).view(*tokens.shape, -1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.word_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.word_output = nn.Linear(width, width)
        self.grid_query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.grid_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(
        self,
        hidden: Tensor,
        packing: Packing,
        memory: Context,
        mask: Tensor | None,
        cache: State,
        future_mask: Tensor | None,
        dropout: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, State, Tensor]:
        """Transform packed `hidden` (tokens, H). Only attention unpacks it into captions."""
        width = hidden.shape[-1]
        inputs = packing.unpack(self.word_input(hidden)).view(cache[0].shape[0], -1, 3 * width)
        query, *new_entries = (_split_heads(part, self.head_count) for part in inputs.chunk(3, -1))
        keys, values = (torch.cat(pair, 2) for pair in zip(cache, new_entries, strict=True))
        scores = _compute_attention_scores(query, keys)
        if future_mask is not None:
            scores = scores.masked_fill(future_mask, -torch.inf)
        attended = scores.softmax(-1) @ values
        hidden = hidden + dropout(self.word_output(packing.pack(_merge_heads(attended))))

        # All hypotheses of an image attend to its grid in one product: (B, heads, K * T, L).
        grid_keys, grid_values = memory
        query = packing.unpack(self.grid_query(hidden)).view(grid_keys.shape[0], -1, width)
        scores = _compute_attention_scores(_split_heads(query, self.head_count), grid_keys)
        weights = mask_padding(scores, mask).softmax(-1)
        hidden = hidden + dropout(
            self.grid_output(packing.pack(_merge_heads(weights @ grid_values)))
        )
        return hidden + dropout(self.feed_forward(hidden)), (keys, values), weights


def _compute_attention_scores(query: Tensor, keys: Tensor) -> Tensor:
    """Compute the scores explicitly, since torch's fused attention does not return weights."""
    return (query @ keys.mT) * keys.shape[-1] ** -0.5


def _split_heads(values: Tensor, head_count: int) -> Tensor:
    return values.unflatten(-1, (head_count, -1)).transpose(1, 2)


def _merge_heads(values: Tensor) -> Tensor:
    """Reshape (N, heads, T, H / heads) to (N * T, H)."""
    return values.transpose(1, 2).flatten(2).flatten(0, 1)


def _encode_positions(positions: Tensor, width: int) -> Tensor:
    """Return sinusoidal position encodings (T, width)."""
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
