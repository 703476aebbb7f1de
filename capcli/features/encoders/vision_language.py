"""The vision tower and connector of a pretrained vision-language model, as an encoder."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from capcli.errors import CapcliError, UsageError
from capcli.features.encoders.backbone import (
    Backbone,
    BackboneOutput,
    PreprocessingConfig,
    hash_unordered_tensors,
    reshape_tokens_to_grid,
)
from capcli.features.encoders.hub import Repository, check_no_missing_weights, translate_load_errors
from capcli.progress import Reporter

MODEL_TYPES = ("idefics3", "smolvlm")


def check_family(repository: Repository) -> None:
    if repository.model_type not in MODEL_TYPES:
        raise CapcliError(
            f"{repository.name} is a model of type {repository.model_type}. capcli supports "
            "only the Idefics3 and SmolVLM family, such as hf:HuggingFaceTB/SmolVLM-256M-Instruct."
        )


def load_vision_language_model(repository: Repository, reporter: Reporter) -> Any:
    """Load the full model in its stored dtype. Weights are memory-mapped and load on demand."""
    check_family(repository)
    repository.download(reporter)
    with translate_load_errors(repository.name):
        from transformers import AutoModelForImageTextToText

        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            repository.directory, dtype="auto", output_loading_info=True, trust_remote_code=False
        )
    model, loading_info = loaded
    check_no_missing_weights(repository.name, sorted(loading_info["missing_keys"]))
    return model.eval().requires_grad_(False)


class VisionTower(Backbone):
    """A backbone whose grid contains the image tokens for the language model, without tiling."""

    layer = "connector"

    def __init__(self, repository: Repository, reporter: Reporter) -> None:
        from transformers import AttentionInterface, AutoImageProcessor

        super().__init__()
        self.name, self.revision = repository.name, repository.revision
        full_model = load_vision_language_model(repository, reporter)
        self.vision_model, self.connector = (
            full_model.model.vision_model,
            full_model.model.connector,
        )
        with translate_load_errors(self.name):
            self._processor = AutoImageProcessor.from_pretrained(
                repository.directory, trust_remote_code=False
            )
        self.native_size = self._processor.max_image_size["longest_edge"]
        self._patch_size = full_model.config.vision_config.patch_size
        self._scale_factor = full_model.config.scale_factor
        self._width = full_model.config.text_config.hidden_size
        AttentionInterface.register("capcli_patches", _compute_attention)
        self.vision_model.set_attn_implementation("capcli_patches")

    def get_preprocessing_config(self) -> PreprocessingConfig:
        processor = self._processor
        interpolation = Image.Resampling(processor.resample).name.lower()
        return PreprocessingConfig(
            interpolation, tuple(processor.image_mean), tuple(processor.image_std)
        )

    def get_static_grid_shape(self, image_size: int) -> tuple[int, int]:
        # The patch embedding discards a remainder: 384 pixels are 27 patches of 14.
        grid, remainder = divmod(image_size // self._patch_size, self._scale_factor)
        if remainder or not grid:
            stride = self._patch_size * self._scale_factor
            raise UsageError(
                f"{self.name} does not support --image-size {image_size}. "
                f"Use {self.native_size} or a multiple of {stride}."
            )
        return grid, self._width

    def forward(self, pixels: Tensor) -> BackboneOutput:
        patches = self.vision_model(pixel_values=pixels).last_hidden_state
        return reshape_tokens_to_grid(self.connector(patches)), None

    def compute_weights_hash(self) -> str:
        return hash_unordered_tensors(self.parameters())


def _compute_attention(
    _: object, query: Tensor, key: Tensor, value: Tensor, *__: object, scaling: float, **___: object
) -> tuple[Tensor, None]:
    """Compute attention from inputs (B, heads, patches, d) to an output (B, patches, heads, d)."""
    if is_fused_attention_slow(query):
        # The scores of two heads fit in the CPU cache; those of all heads do not.
        head_pairs = zip(
            *(tensor.split(2, 1) for tensor in (query * scaling, key, value)), strict=True
        )
        output = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in head_pairs], 1)
    else:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scaling)
    return output.transpose(1, 2), None


def is_fused_attention_slow(query: Tensor) -> bool:
    """Return whether this is bf16 inference on a CPU without AMX.

    In that case torch's fused attention kernel is no faster in bf16 than in fp32.
    """
    is_cpu_bf16_inference = (
        query.is_cpu and query.dtype == torch.bfloat16 and not query.requires_grad
    )
    return is_cpu_bf16_inference and not torch.cpu.get_capabilities().get("amx_bf16")
