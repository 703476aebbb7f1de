"""A backbone combined with its preprocessing, which maps uint8 pixels to features."""

import torch
from torch import Tensor, nn

from capcli.config.recipe import HF_PREFIX, RECIPE_VERSION, EncoderChoice, Recipe
from capcli.errors import CapcliError, UsageError, summarize_error
from capcli.features.encoders.backbone import (
    Backbone,
    BackboneOutput,
    Weights,
    create_unsupported_encoder_error,
    hash_tuned_weights,
)
from capcli.features.encoders.from_timm import TimmBackbone
from capcli.features.encoders.from_transformers import TransformersBackbone
from capcli.features.encoders.hub import Repository
from capcli.features.encoders.vision_language import MODEL_TYPES, VisionTower
from capcli.progress import SILENT, Reporter

_MAX_STRIDE = 64


class GridNetwork(nn.Module):
    """A backbone with normalization and pooling, which outputs the feature rows to store."""

    mean: Tensor
    std: Tensor

    @torch.random.fork_rng([])  # constructing a network would advance the caller's RNG
    def __init__(
        self,
        choice: EncoderChoice,
        revision: str | None = None,
        trained_recipe: Recipe | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        """Load the backbone. If set, `trained_recipe` determines the image preprocessing."""
        super().__init__()
        backbone = _load_backbone(choice, revision, reporter).eval().requires_grad_(False)
        image_size = (
            trained_recipe.image_size
            if trained_recipe
            else choice.image_size or backbone.native_size
        )
        self.probe = torch.randn(
            1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0)
        )
        native_grid, width, has_pooled_token = _infer_output_shape(
            backbone, self.probe, validate=trained_recipe is None
        )
        grid = choice.grid or native_grid
        if grid > native_grid:
            backbone = backbone.select_stage(grid, image_size).eval().requires_grad_(False)
            _, width, has_pooled_token = _infer_output_shape(backbone, self.probe, validate=False)
        self.backbone: nn.Module = backbone
        preprocessing = trained_recipe or backbone.get_preprocessing_config()
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std))
        self.recipe = Recipe(
            # Normalize default values, so that equivalent choices have the same recipe.
            choice=EncoderChoice(
                encoder=backbone.name,
                encoder_weights=choice.encoder_weights,
                image_size=None if image_size == backbone.native_size else image_size,
                grid=None if grid == native_grid else grid,
                magnification=choice.magnification,
            ).strip_local_paths(),
            weights_hash=backbone.compute_weights_hash(),
            layer=backbone.layer,
            image_size=image_size,
            interpolation=preprocessing.interpolation,
            mean=preprocessing.mean,
            std=preprocessing.std,
            bgr=preprocessing.bgr,
            grid=0 if choice.magnification else grid,
            width=width,
            pooled=has_pooled_token and not choice.magnification,
            precision="fp32",
            version=RECIPE_VERSION,
            revision=backbone.revision,
        )

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        tuned_weights: Weights,
        choice: EncoderChoice | None = None,
        reporter: Reporter = SILENT,
    ) -> GridNetwork:
        """Load the network that produced `recipe`, and apply `tuned_weights`.

        `choice` can supply a local weights path. Raises `CapcliError` if the loaded weights do not
        match the recipe.
        """
        network = cls(choice or recipe.choice, recipe.revision, recipe, reporter)
        if tuned_weights:
            network.float()  # some networks load in bf16
        network.backbone.load_state_dict(tuned_weights, strict=False)
        actual_recipe = network.recipe.model_copy(
            update={"tuned_hash": hash_tuned_weights(tuned_weights)}
        )
        compared_fields = {"weights_hash", "tuned_hash", "layer", "grid", "width", "pooled"}
        if actual_recipe.model_dump(include=compared_fields) != recipe.model_dump(
            include=compared_fields
        ):
            raise CapcliError(
                f"The loaded weights of {recipe.choice.encoder} differ from those that the model "
                "was trained with, so its captions would be wrong. Pass the original weights with "
                "--encoder-weights, or preprocess and train again."
            )
        network.recipe = recipe.copy_with_precision("fp32")
        return network

    def train(self, mode: bool = True) -> GridNetwork:
        """Stay in eval mode, so that batch norms are frozen and features are batch-invariant."""
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` (B, size, size, 3) to (B, L, D). Any pooled token is the last row."""
        pixels = pixels.flip(-1) if self.recipe.bgr else pixels
        inputs = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        grid, pooled = self.backbone(inputs.to(next(self.backbone.parameters()).dtype))
        if self.recipe.is_bag:  # one row per slide tile
            return (grid.float().mean((2, 3)) if pooled is None else pooled.float())[:, None]
        rows = _pool_grid(grid.float(), self.recipe.grid).flatten(2).mT
        return rows if pooled is None else torch.cat([rows, pooled[:, None].float()], 1)


def _pool_grid(grid: Tensor, side: int) -> Tensor:
    if grid.shape[-1] == side:
        return grid
    if grid.device.type == "mps" and grid.shape[-1] % side:  # MPS requires divisible sizes
        return _pool_grid(grid.cpu(), side).to(grid.device)
    return nn.functional.adaptive_avg_pool2d(grid, side)


def _load_backbone(choice: EncoderChoice, revision: str | None, reporter: Reporter) -> Backbone:
    if not choice.encoder.startswith(HF_PREFIX):
        return TimmBackbone(choice.encoder, choice.image_size, choice.local_weights, revision)
    repository = Repository.find(choice, revision)
    if repository.model_type in MODEL_TYPES:
        return VisionTower(repository, reporter)
    return TransformersBackbone(repository)


def _infer_output_shape(backbone: Backbone, probe: Tensor, validate: bool) -> tuple[int, int, bool]:
    """Return the grid's side length, its feature width, and whether there is a pooled token."""
    if static_shape := backbone.get_static_grid_shape(probe.shape[-1]):
        return *static_shape, False
    probe_grid, pooled = _run_probe(backbone, probe)
    if validate:
        _check_grid_output(backbone, probe, probe_grid)
    return probe_grid.shape[2], probe_grid.shape[1], pooled is not None


def _run_probe(backbone: Backbone, probe: Tensor) -> BackboneOutput:
    try:
        return backbone(probe)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(
            f"{backbone.name} does not accept {probe.shape[-1]} px images: {summarize_error(error)}"
        ) from error
    except (AttributeError, TypeError, IndexError, KeyError) as error:
        raise create_unsupported_encoder_error(
            backbone.name, "it does not map an image to a single feature grid"
        ) from error


def _check_grid_output(backbone: Backbone, probe: Tensor, probe_grid: Tensor) -> None:
    if probe_grid.shape[2] == 1 and probe.shape[-1] > _MAX_STRIDE:
        raise create_unsupported_encoder_error(
            backbone.name, "it outputs a single pooled vector instead of a grid"
        )
    if not torch.allclose(backbone(probe)[0], probe_grid, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise create_unsupported_encoder_error(
            backbone.name, "its output is nondeterministic, as with random patch masking"
        )
