"""The base class of decoders that are trained from scratch."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from capcli.config.model import ModelConfig
from capcli.models.decoders.interface import TrainableDecoder
from capcli.models.inputs import Inputs
from capcli.models.layers.dropout import apply_dropout
from capcli.models.layers.masking import average_locations
from capcli.models.layers.question import QuestionEncoder


class ScratchDecoder(TrainableDecoder):
    """Projects the grid to the model width, and ties the word embeddings to the output layer."""

    specific_options: ClassVar[tuple[str, ...]] = ()  # options that only some decoders accept
    defaults: ClassVar[Mapping[str, Any]] = {}  # overrides of the `ModelOptions` defaults
    epoch_factor: ClassVar[float] = 1
    needs_low_lr: ClassVar[bool] = False

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(
        self, config: ModelConfig, feature_width: int, vocabulary_size: int, pooled: bool = False
    ) -> None:
        super().__init__()
        self.config, self.output_width = config, config.width
        self.register_buffer("feature_mean", torch.zeros(feature_width))
        self.register_buffer("feature_scale", torch.ones(feature_width))
        self.projection = nn.Sequential(
            nn.Linear(feature_width, config.width), nn.LayerNorm(config.width), nn.GELU()
        )
        self.embedding = nn.Embedding(vocabulary_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.word_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.build_layers(config.width)
        self.pooled = None
        if pooled:
            self.pooled = nn.Sequential(
                nn.LayerNorm(feature_width), nn.Linear(feature_width, config.width)
            )
        self.reader = QuestionEncoder(config) if config.questions else None
        self.view_embedding = nn.Embedding(config.views, config.width) if config.views > 1 else None

    @abstractmethod
    def build_layers(self, width: int) -> None:
        """Create the layers that are specific to the subclass, for model width `width`."""

    def initialize_from_data(self, samples: Iterable[Inputs], word_counts: Tensor) -> None:
        """Set the feature statistics from `samples`, and the output bias from `word_counts` (V)."""
        moments = torch.cat([_compute_channel_moments(inputs) for inputs in samples])
        mean, mean_square = moments.mean(0)
        std = (mean_square - mean**2).clamp_min(0).sqrt()
        # Clamp the std, so that near-constant channels are not amplified.
        std = std.clamp_min(0.1 * std.mean() + 1e-6)
        self.feature_mean, self.feature_scale = mean.float(), 1 / std.float()
        self.word_bias.data = (word_counts.double() / word_counts.sum()).log().float()

    def grow_vocabulary(self, word_counts: Tensor) -> None:
        """Grow the embedding and output bias to `len(word_counts)` tokens.

        New rows are the mean embedding plus noise, and new biases are log frequencies.
        """
        old_rows, width = self.embedding.weight.detach(), self.config.width
        new_count, biases = len(word_counts) - len(old_rows), self.word_bias.detach()
        new_rows = old_rows.mean(0) + torch.randn(new_count, width) * width**-0.5
        self.embedding = nn.Embedding.from_pretrained(torch.cat([old_rows, new_rows]), freeze=False)
        log_priors = (word_counts.double() / word_counts.sum()).log().float()
        self.word_bias = nn.Parameter(torch.cat([biases, log_priors[len(old_rows) :]]))

    def project_features(self, inputs: Inputs) -> Tensor:
        """Project features (B, L, D) to (B, L, H).

        Each location also receives its view's pooled token, its view embedding and the question,
        where the model has them.
        """
        dtype = self.feature_mean.dtype
        grid = inputs.features.to(dtype, copy=True).sub_(self.feature_mean)
        if inputs.mask is not None:
            grid.masked_fill_(~inputs.mask[..., None], 0)
        scales = self.feature_scale.expand_as(grid[:, :1])  # drop each channel at all locations
        grid = self.projection(grid.mul_(self._apply_feature_dropout(scales)))
        if self.pooled is not None and inputs.pooled is not None:
            pooled = inputs.pooled.view(len(grid), -1, inputs.pooled.shape[-1])  # (B, views, D)
            projected_pooled = self.pooled(self._apply_feature_dropout(pooled.to(dtype)))
            if inputs.views is not None:
                projected_pooled = projected_pooled.take_along_dim(inputs.views[..., None], 1)
            grid = grid + projected_pooled
        if self.view_embedding is not None and inputs.views is None:
            grid = grid + self.view_embedding.weight[0]
        elif self.view_embedding is not None and inputs.views is not None:
            # View indices beyond the training maximum use the last embedding.
            grid = grid + self.view_embedding(inputs.views.clamp_max(self.config.views - 1))
        if self.reader is not None and inputs.prompt is not None:
            grid = self.reader(grid, inputs.prompt, self.embed(inputs.prompt[:, None]))
        return self.apply_dropout(grid)

    def embed(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` (B, K, T) as (N, T, H), with unit variance at initialization."""
        return self.apply_dropout(self.embedding(tokens.flatten(0, 1)) * self.config.width**0.5)

    def apply_dropout(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self.config.dropout, self.training)

    def compute_logits(self, outputs: Tensor) -> Tensor:
        return nn.functional.linear(
            self.apply_dropout(outputs), self.embedding.weight, self.word_bias
        )

    def _apply_feature_dropout(self, channels: Tensor) -> Tensor:
        return nn.functional.dropout(channels, self.config.feature_dropout, self.training)


def _compute_channel_moments(inputs: Inputs) -> Tensor:
    """Return each image's per-channel mean and mean square, of shape (B, 2, D)."""
    grid = inputs.features.double()
    if inputs.mask is not None:
        grid = grid.masked_fill(~inputs.mask[..., None], 0)
    return torch.stack(
        [average_locations(values, inputs.mask) for values in (grid, grid.square())], 1
    )
