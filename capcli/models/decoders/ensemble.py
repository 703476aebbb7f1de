"""An ensemble of decoders, which averages their token distributions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capcli.models.decoders.interface import (
    Context,
    Decoder,
    DecoderOutput,
    State,
    TrainableDecoder,
)
from capcli.models.inputs import Inputs


class Ensemble(Decoder[Sequence[Inputs]]):
    """Its inputs, context and state have one element per member.

    It reports the attention of the first member that has attention.
    """

    def __init__(self, members: Sequence[TrainableDecoder]) -> None:
        super().__init__()
        self.members = list(members)
        self.max_logit_rows = min(member.max_logit_rows for member in members)
        for index, member in enumerate(members):
            self.add_module(str(index), member)

    def init_state(self, inputs: Sequence[Inputs]) -> tuple[Context, State]:
        initial_values = [
            member.init_state(member_inputs)
            for member, member_inputs in zip(self.members, inputs, strict=True)
        ]
        contexts, states = zip(*initial_values, strict=True)
        return contexts, states

    def forward(self, tokens: Tensor, context: Context, state: State) -> DecoderOutput:
        results = [
            member(tokens, *arguments)
            for member, *arguments in zip(self.members, context, state, strict=True)
        ]
        return DecoderOutput(
            torch.cat([result.outputs for result in results], -1),
            tuple(result.state for result in results),
            next((result.attention for result in results if result.attention is not None), None),
        )

    def compute_logits(self, outputs: Tensor) -> Tensor:
        if len(self.members) == 1:
            return self.members[0].compute_logits(outputs)
        parts = outputs.split([member.output_width for member in self.members], -1)
        log_probs = [
            member.compute_logits(part).float().log_softmax(-1)
            for member, part in zip(self.members, parts, strict=True)
        ]
        return torch.stack(log_probs).logsumexp(0) - math.log(len(self.members))
