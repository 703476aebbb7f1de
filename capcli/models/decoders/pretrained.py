"""A pretrained language model with LoRA adapters, which takes image features as input embeddings.

The prefix of an image is the chat up to the reply. Its keys and values are the context, shared by
all of the image's captions and beams. The last token of the chat serves as the start token.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from capcli.models.decoders.interface import Context, DecoderOutput, State, TrainableDecoder
from capcli.models.inputs import Inputs
from capcli.models.language_model import LanguageModel
from capcli.models.layers.llama import (
    AttentionExtras,
    AttentionFunction,
    LlamaBlock,
    attend_after_prefix,
    attend_within_prefix,
)
from capcli.models.layers.packing import Packing
from capcli.text.vocabulary import END, RESERVED_COUNT

_MASKED_LOGIT = -1e4  # finite, since -inf would make the label-smoothed loss infinite
# Above this size, about 1.5 GB of activations, use gradient checkpointing.
_MAX_STORED_ACTIVATIONS = 13_000_000


class PretrainedDecoder(TrainableDecoder):
    """With `rank` 0 it has no adapters, and equals the base model."""

    max_logit_rows = 512

    before_image: Tensor
    after_image: Tensor
    after_prompt: Tensor

    def __init__(self, base: LanguageModel, rank: int) -> None:
        super().__init__()
        self.base, self.template, config = base, base.template, base.text_model.config
        self.blocks = nn.ModuleList(LlamaBlock(layer, rank) for layer in base.text_model.layers)
        for name in ("before_image", "after_image", "after_prompt"):
            ids = torch.tensor(getattr(self.template, name), dtype=torch.long)
            self.register_buffer(name, ids + RESERVED_COUNT, persistent=False)
        self.output_width = config.hidden_size
        self.cache_bytes_per_token = (
            2 * 4 * len(self.blocks) * config.num_key_value_heads * config.head_dim
        )

    def init_state(self, inputs: Inputs) -> tuple[Context, State]:
        """Return per-layer keys and values: the prefix's as context, an empty cache as state."""
        features, location_mask = inputs.features.float(), inputs.mask
        if location_mask is None:
            location_mask = torch.ones_like(features[..., 0], dtype=torch.bool)
        segments = [
            self._embed_prefix_segment(self.before_image, len(features)),
            (features.masked_fill(~location_mask[..., None], 0), location_mask),
            self._embed_prefix_segment(self.after_image, len(features)),
            self._embed_prefix_segment(self.after_prompt[:-1], len(features)),
        ]
        if inputs.prompt is not None:
            segments.insert(3, self._embed_prefix_segment(inputs.prompt, len(features)))
        embedded, mask = (torch.cat(tensors, 1) for tensors in zip(*segments, strict=True))
        indices = torch.arange(mask.shape[1], device=mask.device)
        attention_mask = (indices <= indices[:, None]) & mask[:, None, None]
        attention_functions = [partial(attend_within_prefix, attention_mask)] * len(self.blocks)
        _, layers = self._run_blocks(
            embedded, mask.cumsum(1) - 1, Packing(mask), attention_functions, mask.numel()
        )
        prefix = tuple(layer.cache for layer in layers)
        return (prefix, mask, location_mask), tuple((k[:, :, :0], v[:, :, :0]) for k, v in prefix)

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        prefix, mask, location_mask = context
        past_length, length = state[0][0].shape[2], tokens.shape[2]
        offsets = torch.arange(past_length, past_length + length, device=tokens.device)
        positions = (mask.sum(1)[:, None, None] + offsets).expand_as(tokens).flatten(0, 1)
        attention_functions = [
            partial(attend_after_prefix, layer_prefix, mask, cache)
            for layer_prefix, cache in zip(prefix, state, strict=True)
        ]
        embedded, packing = self._embed(tokens.flatten(0, 1)), Packing.from_tokens(tokens)
        hidden, layers = self._run_blocks(
            embedded, positions, packing, attention_functions, mask.numel() + packing.count
        )
        outputs = packing.unpack(self.base.text_model.norm(hidden)).view(*tokens.shape, -1)
        cache = tuple(layer.cache for layer in layers)
        return DecoderOutput(outputs, cache, self._compute_image_attention(layers, location_mask))

    def compute_logits(self, outputs: Tensor) -> Tensor:
        logits = nn.functional.pad(
            self.base.head(outputs), (RESERVED_COUNT, 0), value=_MASKED_LOGIT
        )
        end_ids = [RESERVED_COUNT + token for token in self.template.end_tokens]
        logits[..., END] = torch.stack([logits[..., end_id] for end_id in end_ids]).logsumexp(0)
        for end_id in end_ids:
            logits[..., end_id] = _MASKED_LOGIT
        return logits

    def _run_blocks(
        self,
        embedded: Tensor,
        positions: Tensor,
        packing: Packing,
        attention_functions: Sequence[AttentionFunction],
        tokens_in_memory: int,
    ) -> tuple[Tensor, list[AttentionExtras]]:
        """Run `embedded` (N, T, H) through all layers. Return packed (tokens, H) and the extras."""
        cos, sin = self.base.text_model.rotary_emb(embedded, positions)
        hidden, layers = packing.pack(embedded.flatten(0, 1)), []
        activation_count = (
            tokens_in_memory * (self.output_width + embedded.shape[1]) * len(self.blocks)
        )
        use_checkpointing = torch.is_grad_enabled() and activation_count > _MAX_STORED_ACTIVATIONS
        for block, attend in zip(self.blocks, attention_functions, strict=True):
            run_block = (
                partial(checkpoint, block, use_reentrant=False) if use_checkpointing else block
            )
            hidden, extras = run_block(hidden, packing, (cos[:, None], sin[:, None]), attend)
            layers.append(extras)
        return hidden, layers

    def _embed(self, tokens: Tensor) -> Tensor:
        base_ids = torch.where(
            tokens < RESERVED_COUNT, self.template.after_prompt[-1], tokens - RESERVED_COUNT
        )
        return self.base.text_model.embed_tokens(base_ids).float()

    def _embed_prefix_segment(self, tokens: Tensor, image_count: int) -> tuple[Tensor, Tensor]:
        """Return the embeddings (B, T, H) and the mask (B, T) of one segment of the prefix."""
        tokens = tokens.expand(image_count, -1)
        return self._embed(tokens), tokens >= RESERVED_COUNT

    def _compute_image_attention(
        self, layers: Sequence[AttentionExtras], location_mask: Tensor
    ) -> Tensor:
        """Sum attention over layers and heads, and normalize it over the image: (B, K, T, L)."""
        image_offset = len(self.template.before_image)
        weights = torch.stack([layer.prefix_weights for layer in layers]).sum(0)
        weights = weights[..., image_offset : image_offset + location_mask.shape[1]]
        return weights / weights.sum(-1, keepdim=True)
