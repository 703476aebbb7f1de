"""Batched beam search, with diverse groups (Vijayakumar et al. 2016)."""

import torch
from torch import Tensor

from capcli.inference.search.constraints import DecodingConstraints
from capcli.inference.search.frontier import Frontier, Hypothesis
from capcli.models.decoders.interface import Decoder
from capcli.text.vocabulary import PAD


def run_beam_search[InputT](
    decoder: Decoder[InputT],
    inputs: InputT,
    constraints: DecodingConstraints,
    beam_size: int,
    length_penalty: float,
    group_count: int = 1,
    diversity: float = 0,
) -> list[list[Hypothesis]]:
    """Return each image's distinct hypotheses, ranked by length-normalized log-probability."""
    beams = Frontier(decoder, inputs, constraints, beam_size)
    # A group's beams are initially identical, so activate only the first.
    beams.total_log_probs.fill_(-torch.inf)[:, :: beam_size // group_count] = 0
    while beams:
        log_probs = beams.compute_next_log_probs()
        parents, tokens = _select_continuations(
            log_probs, beams.total_log_probs, group_count, diversity
        )
        token_log_probs = log_probs.flatten(1).gather(1, parents * log_probs.shape[-1] + tokens)
        total_log_probs = beams.total_log_probs.gather(1, parents) + token_log_probs
        # There may be fewer continuations than beams.
        beams.extend(tokens.masked_fill(~total_log_probs.isfinite(), PAD), total_log_probs, parents)

    def get_sort_key(hypothesis: Hypothesis) -> float:
        return -normalize_log_prob(hypothesis.log_prob, len(hypothesis.tokens), length_penalty)

    return [
        sorted(
            {h.tokens: h for h in hypotheses if h.log_prob != -torch.inf}.values(), key=get_sort_key
        )
        for hypotheses in beams.results
    ]


def normalize_log_prob(log_prob: float, token_count: int, length_penalty: float) -> float:
    """Return `log_prob / length ** length_penalty`, where the length includes the end token."""
    return log_prob / (token_count + 1) ** length_penalty


def _select_continuations(
    log_probs: Tensor, total_log_probs: Tensor, group_count: int, diversity: float
) -> tuple[Tensor, Tensor]:
    """Return each new beam's parent index and token, both (B, K).

    A group is penalized by `diversity` for each earlier selection of a token at this step.
    """
    group_size = total_log_probs.shape[1] // group_count
    parents: list[Tensor] = []
    tokens: list[Tensor] = []
    for offset in range(0, total_log_probs.shape[1], group_size):
        scores = log_probs[:, offset : offset + group_size]
        if tokens:
            selected_tokens = torch.cat(tokens, 1)
            penalty = torch.zeros_like(scores[:, 0]).scatter_add_(
                1, selected_tokens, diversity * (selected_tokens != PAD)
            )
            scores = scores - penalty[:, None]
        top_indices = (
            (scores + total_log_probs[:, offset : offset + group_size, None])
            .flatten(1)
            .topk(group_size)
            .indices
        )
        parents.append(offset + top_indices // log_probs.shape[-1])
        tokens.append(top_indices % log_probs.shape[-1])
    return torch.cat(parents, 1), torch.cat(tokens, 1)
