"""Additive attention scores (Bahdanau et al. 2015)."""

import torch
from torch import Tensor


def compute_additive_scores(keys: Tensor, query: Tensor, v: Tensor) -> Tensor:
    """Compute v . tanh(keys + query), up to an additive constant that softmax ignores.

    keys (B, L, A), query (B, K, A), v (A) -> (B, K, L), where A is the attention width.
    """
    # tanh(x) = 2 sigmoid(2x) - 1, and sigmoid is the faster of the two.
    return _SigmoidScores.apply(keys[:, None], query[:, :, None], 2 * v.to(keys.dtype))


class _SigmoidScores(torch.autograd.Function):
    """v . sigmoid(2 (keys + query)). The backward pass reuses the (B, K, L, A) tensor in place."""

    @staticmethod
    def forward(ctx, keys: Tensor, query: Tensor, v: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        activations = torch.add(2 * query, keys, alpha=2).sigmoid_()
        ctx.save_for_backward(activations, v)
        return activations @ v

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[no-untyped-def]
        activations, v = ctx.saved_tensors
        v_gradient = gradient.flatten() @ activations.flatten(0, 2)
        input_gradient = activations.addcmul_(activations, activations, value=-1).mul_(
            gradient[..., None]
        )
        return (
            input_gradient.sum(1, keepdim=True) * (2 * v),
            input_gradient.sum(2, keepdim=True) * (2 * v),
            v_gradient,
        )
