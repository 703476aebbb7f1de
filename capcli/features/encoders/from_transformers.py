"""Backbone for transformers vision models, specified as `hf:NAME` or `hf:DIRECTORY`."""

import inspect
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capcli.config.recipe import HF_PREFIX
from capcli.features.encoders.backbone import (
    Backbone,
    BackboneOutput,
    PreprocessingConfig,
    create_unsupported_encoder_error,
    hash_unordered_tensors,
    reshape_tokens_to_grid,
)
from capcli.features.encoders.hub import Repository, check_no_missing_weights, translate_load_errors


class TransformersBackbone(Backbone):
    def __init__(self, repository: Repository) -> None:
        super().__init__()
        self.name, self.revision = repository.name, repository.revision
        model, self._processor = _load_model_and_processor(repository)
        self.model: Any = getattr(model, "vision_model", model)  # discard any text tower
        has_center_crop = getattr(self._processor, "do_center_crop", False)
        size = getattr(self._processor, "crop_size" if has_center_crop else "size", None) or {}
        self.native_size = size.get("height") or size.get("shortest_edge") or 0
        if not self.native_size:
            raise create_unsupported_encoder_error(
                self.name, "its image processor has no fixed output size"
            )
        can_interpolate = (
            "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        )
        self._options = {"interpolate_pos_encoding": True} if can_interpolate else {}

    def get_preprocessing_config(self) -> PreprocessingConfig:
        """Infer the config from the processor's output, which can differ from its settings."""
        side = self.native_size
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        processor_options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
        try:
            expected = self._processor(Image.fromarray(pixels), **processor_options)["pixel_values"]
            expected = expected.reshape(3, side * side).double().numpy()
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise create_unsupported_encoder_error(
                self.name, "its image processor does not return a single untiled image"
            ) from error
        for bgr in (False, True):
            scaled_pixels = (pixels[..., ::-1] if bgr else pixels).reshape(-1, 3).T / 255
            std = scaled_pixels.std(1) / expected.std(1)
            fitted_stats = scaled_pixels.mean(1) - std * expected.mean(1), std
            declared_stats = [
                getattr(self._processor, name, ()) for name in ("image_mean", "image_std")
            ]
            for mean, std in (declared_stats, np.round(fitted_stats, 6) + 0.0):
                if np.shape(mean) == np.shape(std) == (3,) and np.allclose(
                    (scaled_pixels.T - mean) / std, expected.T, atol=1e-3
                ):
                    interpolation = Image.Resampling(self._processor.resample).name.lower()
                    return PreprocessingConfig(interpolation, tuple(mean), tuple(std), bgr)
        raise create_unsupported_encoder_error(
            self.name, "its image processor applies a transform other than normalization"
        )

    def forward(self, pixels: Tensor) -> BackboneOutput:
        output = self.model(pixel_values=pixels, **self._options)
        hidden, pooled = output.last_hidden_state, output.get("pooler_output")
        if hidden.ndim == 4:
            return hidden, None
        return reshape_tokens_to_grid(hidden), hidden[:, 0] if pooled is None else pooled

    def compute_weights_hash(self) -> str:
        return hash_unordered_tensors(self.parameters())


def _load_model_and_processor(repository: Repository) -> tuple[Any, Any]:
    from transformers import AutoImageProcessor, AutoModel

    name, revision = repository.name, repository.revision
    source = name.removeprefix(HF_PREFIX) if revision else repository.directory
    load_options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    with translate_load_errors(name):
        processor = AutoImageProcessor.from_pretrained(source, **load_options)
        model, loading_info = AutoModel.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **load_options
        )
    check_no_missing_weights(
        name, [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    )
    if loading_info["missing_keys"]:
        model.pooler = None
    return model, processor
