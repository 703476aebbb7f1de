"""Backbone for timm models, specified by name, `hf-hub:`, `local-dir:` or a weights file."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from capcli.errors import CapcliError, summarize_error
from capcli.features.encoders.backbone import (
    Backbone,
    BackboneOutput,
    PreprocessingConfig,
    find_cached_revision,
    hash_tensors,
    reshape_tokens_to_grid,
)
from capcli.features.encoders.hub_errors import clamp_hub_timeouts, describe_hub_refusal

_WEIGHT_FILES = (
    *("model.safetensors", "open_clip_model.safetensors"),
    *("pytorch_model.bin", "open_clip_pytorch_model.bin"),
)


class TimmBackbone(Backbone):
    """A timm model's final feature map, or the higher-resolution map at index `stage`."""

    def __init__(
        self,
        name: str,
        image_size: int | None,
        weights: Path | None,
        revision: str | None = None,
        stage: int | None = None,
    ) -> None:
        super().__init__()
        self.name = resolve_model_name(name)
        self.image_size, self.weights, self.stage = image_size, weights, stage
        self.revision = None if weights else revision
        options = {} if stage is None else {"features_only": True, "out_indices": [stage]}
        self.model: Any = self._create_model(**options)
        pretrained_cfg = self.model.pretrained_cfg
        # A transformer must be constructed for its input size. CLIP's ResNet also declares a fixed
        # size, but only its unused head depends on it, and that would not load at another size.
        if (
            image_size
            and pretrained_cfg.get("fixed_input_size")
            and not self._accepts_image_size(image_size)
        ):
            self.model = self._create_model(**options, img_size=image_size)
        if stage is not None:
            self.layer = self.model.feature_info.module_name()[0]
        self.native_size = pretrained_cfg["input_size"][-1]
        repository = pretrained_cfg.get("hf_hub_id")
        if repository and not (weights or "@" in repository):
            self.revision = find_cached_revision(repository, _WEIGHT_FILES)

    def get_preprocessing_config(self) -> PreprocessingConfig:
        pretrained_cfg = self.model.pretrained_cfg
        return PreprocessingConfig(
            pretrained_cfg["interpolation"],
            tuple(pretrained_cfg["mean"]),
            tuple(pretrained_cfg["std"]),
        )

    def forward(self, pixels: Tensor) -> BackboneOutput:
        model = self.model
        output = model.forward_features(pixels) if self.stage is None else model(pixels)[0]
        if output.ndim == 3:
            grid = reshape_tokens_to_grid(output, getattr(model, "num_prefix_tokens", 0))
            pooled = model.forward_head(output, pre_logits=True)
            return grid, pooled if pooled.shape[1:] == grid.shape[1:2] else None
        # timm does not mark every NHWC model, but a square image gives a square grid.
        channels_last = output.shape[2] != output.shape[3] or (
            getattr(model, "output_fmt", None) == "NHWC"
        )
        return output.permute(0, 3, 1, 2) if channels_last else output, None

    def compute_weights_hash(self) -> str:
        return hash_tensors(tensor for _, tensor in sorted(self.state_dict().items()))

    def select_stage(self, grid: int, image_size: int) -> Backbone:
        stages = getattr(self.model, "feature_info", [])
        stage_indices = [
            i for i, stage in enumerate(stages) if image_size // stage["reduction"] >= grid
        ]
        if not stage_indices:
            return super().select_stage(grid, image_size)
        return TimmBackbone(
            self.name, self.image_size, self.weights, self.revision, stage_indices[-1]
        )

    def _accepts_image_size(self, image_size: int) -> bool:
        try:
            with torch.no_grad():
                self.eval()(torch.zeros(1, 3, image_size, image_size))
        except RuntimeError, AssertionError:
            return False
        return True

    def _create_model(self, **options: Any) -> Any:
        name, overlay = self.name, {}
        clamp_hub_timeouts()
        try:
            if self.weights and self.weights.is_dir():
                name = f"local-dir:{self.weights}"
            elif self.weights:
                overlay = _build_weights_overlay(name, self.weights)
            elif self.revision and ":" in name:
                name = f"{name}@{self.revision}"
            elif self.revision:
                repository = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", "")
                overlay = {"hf_hub_id": f"{repository}@{self.revision}"}
            with _SkipRandomInit():
                return timm.create_model(
                    name, pretrained=True, pretrained_cfg_overlay=overlay, **options
                )
        except Exception as error:  # Hub, HTTP and timm errors share no base class
            if hub_message := describe_hub_refusal(error, self._get_repository_id()):
                raise CapcliError(f"Cannot load the encoder {self.name}. {hub_message}") from error
            raise CapcliError(
                f"Cannot load the encoder {self.name}: {summarize_error(error)} "
                f"{self._get_load_advice()}"
            ) from error

    def _get_repository_id(self) -> str:
        if ":" in self.name:
            return self.name.partition(":")[2]
        return getattr(timm.models.get_pretrained_cfg(self.name), "hf_hub_id", "")

    def _get_load_advice(self) -> str:
        if self.weights and not self.name.startswith("local-dir:"):
            return f"--encoder-weights ({self.weights}) must be a weights file for this encoder."
        if ":" in self.name:
            return "Check the name. Offline, download its files and pass local-dir:DIRECTORY."
        return (
            f"Offline, download the .safetensors file of "
            f"huggingface.co/{self._get_repository_id()}, and pass it with --encoder-weights FILE."
        )


class _SkipRandomInit(TorchFunctionMode):
    """Replaces random weight initialization, which is slower than loading, with zeros."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, nn.init.normal_, Tensor.normal_):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **kwargs)


def resolve_model_name(name: str) -> str:
    """Return `name` with its pretrained tag, because timm's default tag may change."""
    if ":" in name:
        return name
    if "/" in name:
        raise CapcliError(
            f"The encoder {name} needs a prefix: hf:{name} for a transformers model, "
            f"hf-hub:{name} for a timm model on the Hub, or local-dir:{name} for one on disk."
        )
    try:
        pretrained_cfg = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        pretrained_cfg = None
    if pretrained_cfg is None or not pretrained_cfg.has_weights:
        similar_names = timm.list_pretrained(f"{name.split('.')[0]}*")[:5]
        raise CapcliError(
            f"timm has no pretrained encoder named {name!r}. "
            + (
                f"Similar names: {', '.join(similar_names)}."
                if similar_names
                else "See huggingface.co/timm."
            )
        )
    architecture = name.split(".")[0]
    return f"{architecture}.{pretrained_cfg.tag}" if pretrained_cfg.tag else architecture


def _build_weights_overlay(name: str, file: Path) -> dict[str, Any]:
    """Return a `pretrained_cfg_overlay` that loads the weights in `file`.

    The classifier may have any class count or be absent. All other weights must match the model.
    """
    weights = timm.models.load_state_dict(str(file))
    # timm ignores `state_dict` if `source` still refers to the Hub.
    overlay: dict[str, Any] = {"state_dict": weights, "custom_load": False, "source": ""}
    pretrained_cfg = timm.models.get_pretrained_cfg(name)
    if pretrained_cfg and f"{pretrained_cfg.first_conv}.weight" in weights:  # timm's key names
        overlay["num_classes"] = len(weights.get(f"{pretrained_cfg.classifier}.weight", ()))
    return overlay
