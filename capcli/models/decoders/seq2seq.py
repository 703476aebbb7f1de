"""Global dot-product attention (Luong et al. 2015): attention follows the RNN step.

h     = RNN(E y, h)
alpha = softmax(h . W a_i / sqrt(H))
p     = softmax(E tanh(W_c [h, sum_i alpha_i a_i]))
"""

import torch
from torch import Tensor, nn

from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import Context, DecoderOutput, State
from capcli.models.inputs import Inputs
from capcli.models.layers.masking import average_locations, mask_padding
from capcli.models.layers.recurrent import InitialState, StackedRNN


class Seq2Seq(ScratchDecoder):
    specific_options = ("cell",)

    def build_layers(self, width: int) -> None:
        self.rnn = StackedRNN(self.config)
        self.initial_state = InitialState(width, self.rnn.state_count)
        self.key = nn.Linear(width, width, bias=False)
        self.combine = nn.Linear(2 * width, width)

    def init_state(self, inputs: Inputs) -> tuple[Context, State]:
        grid = self.project_features(inputs)
        keys = self.key(grid) * self.config.width**-0.5
        return (grid, keys, inputs.mask), self.initial_state(average_locations(grid, inputs.mask))

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        grid, keys, mask = context
        h, state = self.rnn(self.embed(tokens), tokens, state)
        h = h.reshape(len(tokens), -1, h.shape[-1])  # (B, K * T, H)
        alpha = mask_padding(h @ keys.mT, mask).softmax(-1)
        outputs = self.combine(torch.cat([h, alpha @ grid], -1)).tanh()
        return DecoderOutput(outputs.view(*tokens.shape, -1), state, alpha.view(*tokens.shape, -1))
