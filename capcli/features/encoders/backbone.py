"""The library-independent interface of a pretrained network, and weight hashing."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from capcli.errors import CapcliError, UsageError

Weights = Mapping[str, Tensor]
BackboneOutput = tuple[Tensor, Tensor | None]  # grid (B, D, rows, columns), pooled token (B, D)


class PreprocessingConfig(NamedTuple):
    """The resizing, normalization and channel order that the pretrained weights expect."""

    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


class Backbone(nn.Module, ABC):
    """A pretrained network that maps normalized pixels to a grid and an optional pooled token."""

    name: str
    layer = "last"
    native_size: int
    revision: str | None = None  # Hub commit hash

    @abstractmethod
    def get_preprocessing_config(self) -> PreprocessingConfig:
        """Return the image preprocessing that the weights expect."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> BackboneOutput:
        """Map normalized `pixels` (B, 3, size, size) to a grid and an optional pooled token."""

    @abstractmethod
    def compute_weights_hash(self) -> str:
        """Return a hash that identifies the pretrained weights."""

    def get_static_grid_shape(self, image_size: int) -> tuple[int, int] | None:
        """Return (side length, feature width) if known without a forward pass, else None."""
        return None

    def select_stage(self, grid: int, image_size: int) -> Backbone:
        """Return a backbone for the deepest stage with at least `grid` x `grid` locations.

        Raises:
            UsageError: No stage has that resolution for inputs of `image_size` pixels.
        """
        raise UsageError(
            f"{self.name} has no stage with a grid of at least {grid} x {grid} at {image_size} px. "
            "Lower --grid or raise --image-size."
        )


def create_unsupported_encoder_error(name: str, reason: str) -> CapcliError:
    return CapcliError(f"{name} cannot be used as an encoder: {reason}. Choose another --encoder.")


def find_cached_revision(repository: str, files: Iterable[str]) -> str | None:
    """Return the commit of the cached main branch, if one of `files` is in the Hub cache."""
    cached_paths = (try_to_load_from_cache(repository, name) for name in files)
    return next((Path(path).parent.name for path in cached_paths if isinstance(path, str)), None)


def reshape_tokens_to_grid(tokens: Tensor, prefix_count: int = 0) -> Tensor:
    """Reshape (B, tokens, D) to (B, D, side, side), dropping leading class and register tokens."""
    side = math.isqrt(tokens.shape[1] - prefix_count)
    return tokens[:, -side * side :].mT.unflatten(2, (side, side))


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def hash_unordered_tensors(weights: Iterable[Tensor]) -> str:
    """Hash `weights` independently of names and order, which vary across transformers versions."""
    digests = sorted(hash_tensors([weight]) for weight in weights)
    return hash_tensors([torch.tensor(list("".join(digests).encode()))])


def hash_tuned_weights(tuned_weights: Weights) -> str | None:
    return (
        hash_tensors(tuned_weights[name] for name in sorted(tuned_weights))
        if tuned_weights
        else None
    )
