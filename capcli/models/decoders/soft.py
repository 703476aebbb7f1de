"""Show, Attend and Tell (Xu et al. 2015), with soft attention.

With locations a_i, the previous hidden state h and the previous word y:

    e_i   = v . tanh(W a_i + U h)
    alpha = softmax(e)
    z     = sigmoid(gate(h)) * sum_i alpha_i a_i
    h'    = LSTM(E y, z, h)
    p     = softmax(E tanh(E y + L [h', z]))
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import Context, DecoderOutput, State
from capcli.models.inputs import Inputs
from capcli.models.layers.additive import compute_additive_scores
from capcli.models.layers.masking import average_locations, mask_padding
from capcli.models.layers.packing import TimeMajorPacking
from capcli.models.layers.recurrent import InitialState, StackedRNN


class AttentionWeights(NamedTuple):
    applied: Tensor  # (B, K, L), the weights used to compute z
    alpha: Tensor  # (B, K, L), the weights to report
    choice_log_prob: Tensor | None = None  # (B, K), of the sampled location


class SoftAttention(ScratchDecoder):
    specific_options = ("cell", "doubly_stochastic")

    def build_layers(self, width: int) -> None:
        self.rnn = StackedRNN(self.config)
        self.initial_state = InitialState(width, self.rnn.state_count)
        self.key = nn.Linear(width, width // 2)  # W
        self.query = nn.Linear(width, width // 2, bias=False)  # U
        self.score = nn.Linear(width // 2, 1, bias=False)  # v
        self.gate = nn.Linear(width, 1)
        self.glimpse_input = nn.Linear(width, self.rnn.gate_width, bias=False)  # z into the LSTM
        self.deep_output = nn.Linear(2 * width, width)  # L

    def init_state(self, inputs: Inputs) -> tuple[Context, State]:
        grid = self.project_features(inputs)
        state = self.initial_state(average_locations(grid, inputs.mask))
        return (grid, self.key(grid), inputs.mask), state

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        grid, keys, mask = context
        packing, batch_shape = TimeMajorPacking(tokens), tokens.shape[:2]
        v = self.score.weight[0]
        outputs, glimpses, step_weights = [], [], []
        # `active_rows` selects the captions that have not ended at this time step.
        for active_rows, word_input in self.rnn.project_word_inputs(self.embed(tokens), packing):
            state = tuple(map(active_rows.pack, state))
            h = self.rnn.get_hidden_state(state)
            e = compute_additive_scores(
                keys, active_rows.unpack(self.query(h)).unflatten(0, batch_shape), v
            )
            weights = self.attend(mask_padding(e, mask))
            z = self.gate(h).sigmoid() * active_rows.pack((weights.applied @ grid).flatten(0, 1))
            output, state = self.rnn.step(word_input + self.glimpse_input(z), state)
            state = tuple(map(active_rows.unpack, state))
            outputs.append(output)
            glimpses.append(z)
            step_weights.append(weights)
        projected = self.deep_output(torch.cat([torch.cat(outputs), torch.cat(glimpses)], -1))
        deep_outputs = (
            self.embedding(tokens) + packing.unpack(projected).unflatten(0, batch_shape)
        ).tanh()
        log_probs = [
            step.choice_log_prob for step in step_weights if step.choice_log_prob is not None
        ]
        alphas = torch.stack([step.alpha for step in step_weights], 2)
        return DecoderOutput(
            deep_outputs, state, alphas, torch.stack(log_probs, 2) if log_probs else None
        )

    def attend(self, scores: Tensor) -> AttentionWeights:
        """Convert `scores` (B, K, L) to attention weights."""
        alpha = scores.softmax(-1)
        return AttentionWeights(alpha, alpha)

    def compute_auxiliary_loss(
        self, inputs: Inputs, output: DecoderOutput, log_probs: Tensor, mask: Tensor
    ) -> Tensor:
        """Compute the doubly stochastic regularizer, lambda * sum_i (1 - sum_t alpha_ti)^2."""
        if not self.config.doubly_stochastic:
            return super().compute_auxiliary_loss(inputs, output, log_probs, mask)
        assert output.attention is not None
        deviation = 1 - (output.attention * mask[..., None]).sum(2)  # (B, K, L)
        if inputs.mask is not None:
            deviation = deviation * inputs.mask[:, None]
        return self.config.doubly_stochastic * (deviation.square().sum(-1) * mask[..., 0]).sum()
