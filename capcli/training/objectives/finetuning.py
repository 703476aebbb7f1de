"""Fine-tune the encoder's last stages together with the decoder, from pixels."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2

from capcli.dataset.records import Record, View, index_views_by_key
from capcli.errors import ImageError
from capcli.features.encoders.network import GridNetwork
from capcli.features.encoding import load_verified_image
from capcli.media.bags import Features
from capcli.media.images import resize_to_square
from capcli.models.cases import join_views
from capcli.models.inputs import Inputs
from capcli.runtime.device import Runtime
from capcli.training.loader import Batch
from capcli.training.objectives.base import Objective, build_weight_decay_groups

_TUNED_FRACTION = 0.25  # of the weight tensors: a ResNet's last stage, or three blocks of twelve
_ENCODER_LR_SCALE = 0.05  # encoder learning rate / decoder learning rate


class PixelInputs(NamedTuple):
    images: Tensor  # uint8 (views of all cases, size, size, 3)
    prompt: Tensor | None
    view_counts: list[int]  # per case

    def map(self, transform: Callable[[Tensor], Tensor]) -> PixelInputs:
        prompt = None if self.prompt is None else transform(self.prompt)
        return PixelInputs(transform(self.images), prompt, self.view_counts)


class EncoderFinetuning(Objective[PixelInputs]):
    """Wraps an objective, and computes its features from augmented pixels in each step."""

    def __init__(self, network: GridNetwork, objective: Objective[Inputs]) -> None:
        super().__init__()
        self.network, self.objective = network, objective
        _unfreeze_last_stages(network)
        # Horizontal flips or color jitter would invalidate words such as "left" and "red".
        self._crop = v2.RandomResizedCrop(
            network.recipe.image_size, (0.7, 1), (0.85, 1.18), InterpolationMode.BICUBIC
        )

    def forward(self, batch: Batch[PixelInputs], progress: float) -> tuple[Tensor, Tensor]:
        images, prompt, view_counts = batch.inputs
        crops = [self._crop(image.permute(2, 0, 1)).permute(1, 2, 0) for image in images]
        rows, recipe = self.network(torch.stack(crops)), self.network.recipe
        if max(view_counts) == 1:
            inputs = Inputs.from_rows(rows, recipe.pooled, prompt)
        else:
            inputs = join_views(
                [case_rows.unbind() for case_rows in rows.split(view_counts)], recipe, prompt
            )
        encoded_batch = Batch(
            inputs, batch.captions, batch.caption_count, batch.record_indices, batch.weight
        )
        return self.objective(encoded_batch, progress)

    def get_tuned_encoder_parameters(self) -> dict[str, nn.Parameter]:
        weights = self.network.backbone.named_parameters()
        return {name: weight for name, weight in weights if weight.requires_grad}

    def build_parameter_groups(self) -> list[dict[str, Any]]:
        # Weight decay would pull pretrained weights toward zero, not toward their initial values.
        tuned = list(self.get_tuned_encoder_parameters().values())
        encoder_groups = build_weight_decay_groups(
            tuned, lr_scale=_ENCODER_LR_SCALE, weight_decay=0
        )
        return self.objective.build_parameter_groups() + encoder_groups


class OnTheFlyEncoder:
    """Loads pixels for training, and encodes them with the current weights for validation."""

    def __init__(self, network: GridNetwork, runtime: Runtime) -> None:
        self._network, self._runtime = network, runtime

    def load_pixels(self, records: Sequence[Record], prompt: Tensor | None = None) -> PixelInputs:
        views = [view for record in records for view in record.views]
        return PixelInputs(
            self._load_views(views), prompt, [len(record.views) for record in records]
        )

    @torch.no_grad()
    def load_features(self, cases: Sequence[Any]) -> list[list[Features] | ImageError]:
        unique_views = index_views_by_key(cases)  # questions share images
        pixels = self._load_views(list(unique_views.values())).to(self._runtime.device)
        with self._runtime.autocast():
            grids = torch.cat([self._network(part) for part in pixels.split(16)])
        grids_by_key = dict(zip(unique_views, grids.half().cpu().numpy(), strict=True))
        return [[Features(grids_by_key[view.key]) for view in record.views] for record in cases]

    def _load_views(self, views: Sequence[View]) -> Tensor:
        recipe = self._network.recipe

        def load(view: View) -> np.ndarray:
            return resize_to_square(
                load_verified_image(view, recipe), recipe.image_size, recipe.interpolation
            )

        with ThreadPoolExecutor() as pool:
            return torch.from_numpy(np.stack(list(pool.map(load, views))))


def _unfreeze_last_stages(network: GridNetwork) -> None:
    """Unfreeze the last `_TUNED_FRACTION` of the weight tensors that affect the features.

    Gradients identify them in any architecture, which excludes an unused classifier head.
    """
    weights = dict(network.backbone.requires_grad_().named_parameters())
    outputs = [part.sum() for part in network.backbone(network.probe) if part is not None]
    gradients = torch.autograd.grad(outputs, list(weights.values()), allow_unused=True)
    network.requires_grad_(False)
    used_names = [
        name for name, gradient in zip(weights, gradients, strict=True) if gradient is not None
    ]
    first_index = int((1 - _TUNED_FRACTION) * len(used_names))
    for name in used_names[first_index:]:
        weights[name].requires_grad_()
