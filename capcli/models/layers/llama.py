"""A transformers Llama layer with LoRA adapters, attending to a prefix shared by all captions.

    x += output(attention(rotate(query(n)), rotate(key(n)), value(n))), where n = norm(x)
    x += down(silu(gate(n)) * up(n)), where n = norm(x)

Attention is grouped-query: each of G groups has R heads that share keys and values of size d.
P is the prefix length, and S is the number of caption tokens so far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capcli.models.layers.lora import wrap_with_lora
from capcli.models.layers.masking import mask_padding
from capcli.models.layers.packing import Packing


class AttentionExtras(NamedTuple):
    """The key/value cache and the attention weights, returned with the attention output."""

    cache: tuple[Tensor, Tensor]  # keys and values (N, G, S, d), including the new tokens
    prefix_weights: Tensor  # (B, K, T, P), summed over heads; empty for the prefix pass


# Maps the new queries, keys and values to the output (N, heads, T, d) and its extras.
AttentionFunction = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, AttentionExtras]]


class LlamaBlock(nn.Module):
    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.query, self.key = (
            wrap_with_lora(attention.q_proj, rank),
            wrap_with_lora(attention.k_proj, rank),
        )
        self.value, self.output = (
            wrap_with_lora(attention.v_proj, rank),
            wrap_with_lora(attention.o_proj, rank),
        )
        self.gate, self.up = wrap_with_lora(mlp.gate_proj, rank), wrap_with_lora(mlp.up_proj, rank)
        self.down = wrap_with_lora(mlp.down_proj, rank)
        self.activation, self.head_size = mlp.act_fn, attention.head_dim

    def forward(
        self,
        hidden: Tensor,
        packing: Packing,
        rotation: tuple[Tensor, Tensor],
        attend: AttentionFunction,
    ) -> tuple[Tensor, AttentionExtras]:
        """Transform packed `hidden` (tokens, H), with `rotation` as (cos, sin) of (N, 1, T, d)."""
        cos, sin = rotation
        normalized = _cast_to_autocast_dtype(self.attention_norm(hidden))
        query, key, value = (
            packing.unpack(linear(normalized))
            .view(len(cos), cos.shape[2], -1, self.head_size)
            .transpose(1, 2)
            .float()
            for linear in (self.query, self.key, self.value)
        )
        query, key = (
            _apply_rotary_embedding(query, cos, sin),
            _apply_rotary_embedding(key, cos, sin),
        )
        with torch.autocast(hidden.device.type, enabled=False):  # large scores need fp32
            output, extras = attend(query, key, value)
        merged_heads = packing.pack(output.transpose(1, 2).flatten(2).flatten(0, 1))
        hidden = hidden + self.output(_cast_to_autocast_dtype(merged_heads))
        normalized = _cast_to_autocast_dtype(self.mlp_norm(hidden))
        return hidden + self.down(
            self.activation(self.gate(normalized)) * self.up(normalized)
        ), extras


def attend_within_prefix(
    attention_mask: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, AttentionExtras]:
    """Compute self-attention over the prefix, with `attention_mask` of shape (B, 1, P, P)."""
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, enable_gqa=True
    )
    return output, AttentionExtras((key.contiguous(), value.contiguous()), key.new_empty(0))


def attend_after_prefix(
    prefix: tuple[Tensor, Tensor],
    mask: Tensor,
    cache: tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> tuple[Tensor, AttentionExtras]:
    """Attend with one softmax to the image's prefix (B, G, P, d) and the caption so far."""
    keys, values = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
    (image_count, group_count, prefix_length, head_size), length = prefix[0].shape, query.shape[2]
    queries = (
        query.reshape(len(query), group_count, -1, head_size) * head_size**-0.5
    )  # (N, G, R * T, d)

    caption_scores = queries @ keys.mT
    if length > 1:
        positions = torch.arange(keys.shape[2], device=keys.device)
        future_mask = positions > positions[-length:, None]
        caption_scores = caption_scores.masked_fill(
            future_mask.repeat(query.shape[1] // group_count, 1), -torch.inf
        )
    # The K captions of an image attend to its shared prefix in one product.
    scores = torch.einsum("bkgqd,bgpd->bkgqp", queries.unflatten(0, (image_count, -1)), prefix[0])
    scores = mask_padding(scores, mask).flatten(0, 1)
    weights = torch.cat([scores, caption_scores], -1).softmax(-1)

    prefix_weights = weights[..., :prefix_length].unflatten(0, (image_count, -1))
    output = torch.einsum("bkgqp,bgpd->bkgqd", prefix_weights, prefix[1]).flatten(0, 1)
    output = output + weights[..., prefix_length:] @ values
    head_sums = prefix_weights.detach().unflatten(3, (-1, length)).sum((2, 3))
    return output.reshape(query.shape), AttentionExtras((keys, values), head_sums)


def _apply_rotary_embedding(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary position embedding, in which channel i pairs with i + d / 2."""
    first, second = values.chunk(2, -1)
    return values * cos + torch.cat([-second, first], -1) * sin


def _cast_to_autocast_dtype(values: Tensor) -> Tensor:
    """Cast once. Autocast would cast, and save a copy for the backward pass, per matrix product."""
    device = values.device.type
    return (
        values.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else values
    )
