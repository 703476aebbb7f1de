"""Stacked LSTM, GRU or vanilla RNN cells, joined by highway gates."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capcli.config.model import ModelConfig
from capcli.models.layers.packing import Packing, TimeMajorPacking, apply_to_unique_tokens

State = tuple[Tensor, ...]  # per hypothesis: tensors of shape (N, ...)


def _step_lstm(inputs: Tensor, recurrent: Tensor, state: State) -> State:
    i, f, g, o = (inputs + recurrent).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _step_gru(inputs: Tensor, recurrent: Tensor, state: State) -> State:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = inputs.chunk(3, -1), recurrent.chunk(3, -1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (n + (x_z + h_z).sigmoid() * (state[0] - n),)  # (1 - z) n + z h


def _step_rnn(inputs: Tensor, recurrent: Tensor, state: State) -> State:
    return ((inputs + recurrent).tanh(),)


# name -> (update function, gate count, state tensors per layer with the hidden state first)
CELLS = {"lstm": (_step_lstm, 4, 2), "gru": (_step_gru, 3, 1), "rnn": (_step_rnn, 1, 1)}


class StackedRNN(nn.Module):
    """A multi-layer RNN. `step` takes gate inputs, so callers can project all tokens at once."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.update, gate_count, self.states_per_layer = CELLS[config.cell]
        width, layer_count = config.width, config.layers
        self.width, self.gate_width, self.state_count = (
            width,
            gate_count * width,
            layer_count * self.states_per_layer,
        )
        self.inputs = nn.ModuleList(
            nn.Linear(width, gate_count * width) for _ in range(layer_count)
        )
        self.recurrent = nn.ModuleList(
            nn.Linear(width, gate_count * width, False) for _ in range(layer_count)
        )
        self.highways = nn.ModuleList(nn.Linear(width, width) for _ in range(layer_count - 1))

    def initialize_forget_gates(self) -> None:
        """Bias the forget gates so that the initial state persists (Jozefowicz et al. 2015)."""
        for layer in self.inputs:
            gate_biases = layer.get_parameter("bias").data.split(self.width)
            for forget_bias in gate_biases[1:2]:  # a vanilla RNN has no forget gate
                forget_bias += 3

    def project_word_inputs(
        self, embeddings: Tensor, packing: TimeMajorPacking
    ) -> Iterator[tuple[Packing, Tensor]]:
        """Project `embeddings` (N, T, H). Yield each time step's active rows and gate inputs."""
        gate_inputs = apply_to_unique_tokens(
            self.inputs[0], packing.pack(embeddings), packing.tokens
        )
        return zip(packing.steps, packing.split(gate_inputs), strict=True)

    def get_hidden_state(self, state: State) -> Tensor:
        """Return the top layer's hidden state."""
        return state[-self.states_per_layer]

    def step(self, gate_inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """Run one time step. Return the output and the next state."""
        layer_state = state[: self.states_per_layer]
        next_state = self.update(gate_inputs, self.recurrent[0](layer_state[0]), layer_state)
        output = next_state[0]
        for layer, highway in enumerate(self.highways, 1):
            layer_state = state[layer * self.states_per_layer :][: self.states_per_layer]
            layer_state = self.update(
                self.inputs[layer](output), self.recurrent[layer](layer_state[0]), layer_state
            )
            output = output + highway(output).sigmoid() * (layer_state[0] - output)
            next_state += layer_state
        return output, next_state

    def forward(self, inputs: Tensor, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """Map (N, T, H) to (N, T, H). Outputs are undefined at end tokens and padding."""
        outputs, packing = [], TimeMajorPacking(tokens)
        for active_rows, gate_inputs in self.project_word_inputs(inputs, packing):
            output, state = self.step(gate_inputs, tuple(map(active_rows.pack, state)))
            outputs.append(output)
            state = tuple(map(active_rows.unpack, state))
        return packing.unpack(torch.cat(outputs)), state


class InitialState(nn.ModuleList):
    """One tanh MLP per state tensor, applied to the mean feature."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
            for _ in range(count)
        )

    def forward(self, mean: Tensor) -> State:
        return tuple(network(mean) for network in self)
