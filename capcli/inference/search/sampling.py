"""Random sampling. Greedy search is the special case of temperature 0."""

import torch
from torch import Tensor

from capcli.inference.search.constraints import DecodingConstraints
from capcli.inference.search.frontier import Frontier, Hypothesis
from capcli.models.decoders.interface import Decoder
from capcli.text.vocabulary import PAD


def sample_sequences[InputT](
    decoder: Decoder[InputT],
    inputs: InputT,
    constraints: DecodingConstraints,
    count: int,
    temperature: float,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Return `count` hypotheses per image, in sampling order."""
    samples = Frontier(decoder, inputs, constraints, count)
    while samples:
        log_probs = samples.compute_next_log_probs()
        if temperature:
            tokens = sample_tokens(
                _filter_logits(log_probs / max(temperature, 1e-6), top_k, top_p), generator
            )
        else:
            tokens = log_probs.max(-1, keepdim=True).indices
        total_log_probs = samples.total_log_probs + log_probs.gather(-1, tokens)[..., 0]
        samples.extend(
            tokens[..., 0].masked_fill(~total_log_probs.isfinite(), PAD), total_log_probs
        )
    return samples.results


def sample_tokens(logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Sample one token (..., 1) from each row of `logits` (..., V).

    Inverse transform sampling needs one random number per row; `multinomial` needs one per token.
    """
    cumulative = logits.float().softmax(-1).cumsum(-1)
    total = cumulative[..., -1:]
    threshold = total * (1 - torch.rand(total.shape, generator=generator, device=total.device))
    return torch.searchsorted(cumulative, threshold).clamp_max(logits.shape[-1] - 1)


def _filter_logits(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Set the logits outside the top-k and the top-p (nucleus) sets to -inf."""
    if top_k is None and top_p is None:
        return logits
    top_logits, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    if top_p is not None:
        probabilities = top_logits.softmax(-1)
        top_logits = top_logits.masked_fill(
            probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf
        )
    return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, top_logits)
