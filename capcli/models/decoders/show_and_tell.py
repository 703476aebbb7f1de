"""Show and Tell (Vinyals et al. 2015): the image is only the RNN's first input.

h_0 = LSTM(W mean_i a_i, 0)
h   = LSTM(E y, h)
p   = softmax(E W_o h)
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import Context, DecoderOutput, State
from capcli.models.inputs import Inputs
from capcli.models.layers.masking import average_locations
from capcli.models.layers.recurrent import StackedRNN


class ShowAndTell(ScratchDecoder):
    specific_options = ("cell",)
    defaults: ClassVar = {"feature_dropout": 0.3}
    epoch_factor = 1.6
    has_attention = False

    def build_layers(self, width: int) -> None:
        self.rnn = StackedRNN(self.config)
        self.image_norm = nn.LayerNorm(width)
        self.image_input = nn.Linear(width, self.rnn.gate_width)
        self.output = nn.Linear(width, width)  # allows tying the output layer to the embeddings
        if self.config.cell == "lstm":
            self._reserve_image_cells(width)
        else:
            self.rnn.initialize_forget_gates()

    def _reserve_image_cells(self, width: int) -> None:
        """Initialize half of the cells' gates to block words, which would overwrite the image."""
        input_gate, forget_gate, _, _ = self.rnn.inputs[0].get_parameter("bias").data.split(width)
        input_gate[: width // 2] -= 4
        forget_gate[: width // 2] += 5
        self.image_input.bias.data[:width] += 2

    def init_state(self, inputs: Inputs) -> tuple[Context, State]:
        image = self.apply_dropout(
            self.image_norm(average_locations(self.project_features(inputs), inputs.mask))
        )
        zero_state = (torch.zeros_like(image),) * self.rnn.state_count
        _, state = self.rnn.step(self.image_input(image), zero_state)  # this step has no loss
        return (), state

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        outputs, state = self.rnn(self.embed(tokens), tokens, state)
        return DecoderOutput(self.output(outputs).unflatten(0, tokens.shape[:2]), state)
