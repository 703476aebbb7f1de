"""Condition image features on a question (Zhu et al. 2016; Yang et al. 2016)."""

import torch
from torch import Tensor, nn

from capcli.config.model import ModelConfig
from capcli.models.layers.recurrent import StackedRNN
from capcli.text.vocabulary import END


class QuestionEncoder(nn.Module):
    """Encodes the question with a GRU, and uses the encoding to gate and shift each location.

    Any decoder can then attend to the conditioned grid and generate the answer like a caption.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.rnn = StackedRNN(config.model_copy(update={"cell": "gru", "layers": 1}))
        self.summary = nn.Linear(2 * width, width)
        self.marks = nn.Linear(width, 2 * width)

    def forward(self, grid: Tensor, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """Condition `grid` (B, L, H) on question `tokens` (B, T) and `embeddings` (B, T, H)."""
        states, _ = self.rnn(embeddings, tokens, (torch.zeros_like(embeddings[:, 0]),))
        is_word = (tokens > END)[..., None]
        maximum = states.masked_fill(~is_word, -1).amax(1)  # GRU states are greater than -1
        mean = (states * is_word).sum(1) / is_word.sum(1).clamp_min(1)
        question = self.summary(torch.cat([maximum, mean], -1)).tanh()
        gate, shift = self.marks(question)[:, None].chunk(2, -1)
        return grid * gate.sigmoid() + shift
