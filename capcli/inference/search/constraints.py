"""Constraints on the next token during decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from capcli.text.vocabulary import END, PAD, START, UNKNOWN

SUPPRESSED_TOKENS = (PAD, START, UNKNOWN)


@dataclass(frozen=True)
class DecodingConstraints:
    """Limits on the caption length and on repeated n-grams."""

    min_length: int
    max_length: int
    no_repeat_ngram: int | None = None

    def apply(self, log_probs: Tensor, history: Tensor) -> Tensor:
        """Set `log_probs` (B, K, V) to -inf, in place, for tokens that may not follow `history`.

        `history` is (B, K, T), and begins with START.
        """
        end_log_probs = log_probs[..., END].clone()
        length = history.shape[-1] - 1
        for token in SUPPRESSED_TOKENS:
            log_probs[..., token] = -torch.inf
        if length >= self.max_length:
            log_probs.fill_(-torch.inf)
        if self.no_repeat_ngram and length >= self.no_repeat_ngram:
            ngrams = history[..., 1:].unfold(-1, self.no_repeat_ngram, 1)
            suffix = history[..., None, history.shape[-1] - self.no_repeat_ngram + 1 :]
            matches_suffix = (ngrams[..., :-1] == suffix).all(-1)
            log_probs.scatter_(-1, torch.where(matches_suffix, ngrams[..., -1], PAD), -torch.inf)
        if length < self.min_length:  # END remains allowed if every other token is forbidden
            log_probs[..., END] = -torch.inf
            end_log_probs = end_log_probs.masked_fill(log_probs.amax(-1) > -torch.inf, -torch.inf)
        log_probs[..., END] = end_log_probs
        # A finished hypothesis continues with padding, at log-probability 0.
        finished = is_finished(history)
        log_probs.flatten(0, 1).index_fill_(0, finished.flatten().nonzero()[:, 0], -torch.inf)
        log_probs[..., PAD].masked_fill_(finished, 0)
        return log_probs


def is_finished(history: Tensor) -> Tensor:
    return (history[..., -1] == END) | (history[..., -1] == PAD)
