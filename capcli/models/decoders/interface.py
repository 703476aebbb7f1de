"""The decoder interfaces: `Decoder` for search, and `TrainableDecoder` for training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from capcli.models.inputs import Inputs

# Nested tuples whose leaves are tensors or None.
Context = tuple[Any, ...]  # per image: (B, ...), computed once and shared by its hypotheses
State = tuple[Any, ...]  # per hypothesis: (N, ...)


class DecoderOutput(NamedTuple):
    """The result of `Decoder.forward` for a sequence of input tokens."""

    outputs: Tensor  # (B, K, T, H), the input of `compute_logits`
    state: State
    attention: Tensor | None = None  # (B, K, T, L)
    choice_log_probs: Tensor | None = None  # (B, K, T), of the sampled attention locations


class Decoder[InputT](nn.Module, ABC):  # an ensemble takes one `Inputs` per member
    """Maps image inputs and the preceding tokens to the logits of the next token."""

    max_logit_rows = 8192  # maximum number of logit rows in memory at once

    @abstractmethod
    def init_state(self, inputs: InputT) -> tuple[Context, State]:
        """Prepare to decode a batch of B images.

        Args:
            inputs: The images' features, and their prompts if any.

        Returns:
            The context, and the initial state for one hypothesis per image.
        """

    @abstractmethod
    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        """Advance the decoder over `tokens`.

        Args:
            tokens: (B, K, T). Whole captions in training, and one token in search.
            context: The per-image context from `init_state`.
            state: The state of the N hypotheses before `tokens`.

        Returns:
            The outputs (B, K, T, H), the state after `tokens`, and any attention weights.
        """

    @abstractmethod
    def compute_logits(self, outputs: Tensor) -> Tensor:
        """Map `outputs` (..., H) to logits (..., V).

        This is separate from `forward`, so that callers can skip padding positions.
        """

    def run_teacher_forcing(self, inputs: InputT, tokens: Tensor) -> DecoderOutput:
        """Run `forward` on `tokens` (B, K, T) from the initial state."""
        context, state = self.init_state(inputs)
        return self(tokens, context, repeat_state(state, tokens.shape[1]))

    def map_logits(
        self, function: Callable[..., Tensor], outputs: Tensor, *arguments: Tensor
    ) -> Tensor:
        """Compute the row-wise `function(logits, *arguments)` in chunks, to bound memory."""

        def apply_to_chunk(outputs: Tensor, *arguments: Tensor) -> Tensor:
            return function(self.compute_logits(outputs), *arguments)

        if len(outputs) <= self.max_logit_rows:
            return apply_to_chunk(outputs, *arguments)
        chunks = zip(
            *(tensor.split(self.max_logit_rows) for tensor in (outputs, *arguments)), strict=True
        )
        return torch.cat(
            [checkpoint(apply_to_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        )


class TrainableDecoder(Decoder[Inputs]):
    """The decoder of one model. Training, ensembles and `Predictor` use only this interface."""

    output_width: int  # H
    cache_bytes_per_token = 0  # cache growth per hypothesis, if it limits the batch size
    has_attention = True
    has_hard_attention = False

    def compute_auxiliary_loss(
        self, inputs: Inputs, output: DecoderOutput, log_probs: Tensor, mask: Tensor
    ) -> Tensor:
        """Compute decoder-specific loss terms, summed over captions.

        Args:
            inputs: The batch that produced `output`.
            output: The result of teacher forcing.
            log_probs: (B, K, T), the log-probabilities of the targets.
            mask: (B, K, T), False where the target is padding.

        Returns:
            A scalar, which is zero by default.
        """
        return log_probs.new_zeros(())

    def make_argmax_view(self) -> Self:
        """Return a weight-sharing decoder whose hard attention uses the argmax location.

        Hard attention otherwise uses the expectation in inference. Other decoders return `self`.
        """
        return self


def get_trainable_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without frozen weights, which files reference but do not store."""
    weights = module.named_parameters(remove_duplicate=False)
    frozen_names = {name for name, weight in weights if not weight.requires_grad}
    return {
        name: tensor for name, tensor in module.state_dict().items() if name not in frozen_names
    }


def map_tensors(transform: Callable[[Tensor], Tensor], parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Apply `transform` to each tensor of a context or state, preserving the structure."""
    results = []
    for part in parts:
        if isinstance(part, tuple):
            results.append(map_tensors(transform, part))
        else:
            results.append(None if part is None else transform(part))  # type: ignore[arg-type]
    return tuple(results)


def repeat_state(state: State, count: int) -> State:
    return map_tensors(lambda part: part.repeat_interleave(count, 0), state)
