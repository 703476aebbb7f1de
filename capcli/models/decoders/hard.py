"""Show, Attend and Tell with hard attention: one location per word, trained with REINFORCE."""

import copy
from typing import Self

import torch
from torch import Tensor

from capcli.models.decoders.interface import DecoderOutput
from capcli.models.decoders.soft import AttentionWeights, SoftAttention
from capcli.models.inputs import Inputs


class HardAttention(SoftAttention):
    specific_options = (*SoftAttention.specific_options, "reinforce_weight", "entropy_weight")  # type: ignore[assignment]
    epoch_factor = 1.6
    has_hard_attention = True

    sampled_fraction = 0.5  # of the training tokens; the others use the expectation
    use_argmax = False
    baseline: Tensor

    def build_layers(self, width: int) -> None:
        super().build_layers(width)
        # A single location is uninformative, so retain the mean feature in the state.
        self.rnn.initialize_forget_gates()
        self.register_buffer("baseline", torch.zeros(()))  # running mean of token log-probabilities

    def make_argmax_view(self) -> Self:
        view = copy.copy(self)  # shallow copy, which shares the weights
        view.use_argmax = True
        return view

    def attend(self, scores: Tensor) -> AttentionWeights:
        log_alpha = scores.float().log_softmax(-1)
        alpha = log_alpha.exp()
        if not self.training:
            applied = _encode_one_hot(alpha.argmax(-1), alpha) if self.use_argmax else alpha
            return AttentionWeights(applied, applied)
        is_sampled = torch.rand_like(alpha[..., 0]) < self.sampled_fraction
        sampled = _encode_one_hot(self.sample_locations(alpha), alpha)
        log_prob = (sampled * log_alpha).sum(-1) * is_sampled
        return AttentionWeights(torch.where(is_sampled[..., None], sampled, alpha), alpha, log_prob)

    def sample_locations(self, alpha: Tensor) -> Tensor:
        """Sample indices from `alpha` (..., L) by Gumbel-max; `multinomial` would sync the GPU."""
        return (alpha / torch.empty_like(alpha).exponential_()).argmax(-1)

    def compute_auxiliary_loss(
        self, inputs: Inputs, output: DecoderOutput, log_probs: Tensor, mask: Tensor
    ) -> Tensor:
        """Add the REINFORCE and entropy terms to the loss of soft attention.

        -lambda_r * (log p(words) - baseline) * log p(location) - lambda_e * H[alpha]
        """
        soft_loss = super().compute_auxiliary_loss(inputs, output, log_probs, mask)
        if output.choice_log_probs is None or output.attention is None:
            return soft_loss
        rewards, alpha = log_probs.detach(), output.attention
        # A location affects only the current and later words, so use the reward-to-go.
        advantage = ((rewards - self.baseline) * mask).flip(-1).cumsum(-1).flip(-1)
        reinforce = (advantage * output.choice_log_probs).sum()
        entropy = -((alpha * alpha.clamp_min(1e-9).log()).sum(-1) * mask).sum()
        self.baseline.lerp_((rewards * mask).sum() / mask.sum(), 0.1)
        return (
            soft_loss
            - self.config.reinforce_weight * reinforce
            - self.config.entropy_weight * entropy
        )


def _encode_one_hot(locations: Tensor, template: Tensor) -> Tensor:
    return torch.zeros_like(template).scatter_(-1, locations[..., None], 1)
