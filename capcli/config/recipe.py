"""Recipes: feature extraction configurations. Features of different recipes are never mixed."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from capcli.config.general import EncoderWeights
from capcli.config.options import FrozenModel, Help, Options
from capcli.errors import UsageError, format_flag
from capcli.limits import MAX_IMAGE_SIZE

DEFAULT_ENCODER = "resnet50_clip.openai"
HF_PREFIX = "hf:"  # prefix of a transformers model, on the hub or in a local directory
STARTER_BASE = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
KNOWN_REVISIONS = {STARTER_BASE: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"}
RECIPE_VERSION = 2  # versions differ in how they read 16-bit and float images
PRECOMPUTED_ENCODER = "ready-made features"  # stored as the encoder name of feature files
DEFAULT_MAGNIFICATION = 20.0
MAX_BAG_ROWS = 512  # a larger bag is pooled to this row count before it is stored

InputType = Literal["images", "slides", "feature files"]
Precision = Literal["fp32", "bf16"]
PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16")

# Directory names are part of the storage format. A field is omitted from the name's hash when it
# has the value below, so these values must stay fixed even if a default changes. A new field
# needs an entry with the value that existing recipes imply.
_VALUES_OMITTED_FROM_NAME = {
    "encoder": "resnet50_clip.openai",
    "pooled": False,
    "version": 1,
    "bgr": False,
}


class EncoderChoice(Options):
    """The requested encoder settings. None selects the default of the encoder's weights."""

    panel = "Features"

    encoder: Annotated[
        str,
        Help(
            "Image encoder (backbone): a timm model name, hf-hub:NAME, local-dir:DIRECTORY, or "
            "hf:NAME for a transformers model.",
            f"the dataset's, or {DEFAULT_ENCODER}",
        ),
    ] = DEFAULT_ENCODER
    image_size: Annotated[
        int | None,
        Help("Input resolution of the encoder: the side length in pixels.", "the encoder's"),
        Field(ge=32, le=MAX_IMAGE_SIZE),
    ] = None
    grid: Annotated[
        int | None,
        Help(
            "Side length of the feature grid. A value below the encoder's output size pools the "
            "features; a value above it uses an earlier layer.",
            "the encoder's",
        ),
        Field(ge=1, le=64),
    ] = None
    magnification: Annotated[
        float | None,
        Help("Magnification (objective power) at which whole-slide images are tiled.", "20"),
        Field(ge=0.25, le=100),
    ] = None
    encoder_weights: EncoderWeights = None  # a recipe stores only the last path component

    @property
    def local_weights(self) -> Path | None:
        """The local file or directory of the weights, or None if they come from the hub."""
        if self.encoder_weights:
            return Path(self.encoder_weights).expanduser().absolute()
        library, _, source = self.encoder.partition(":")
        if library == "local-dir" or (library == "hf" and Path(source).expanduser().is_dir()):
            return Path(source).expanduser().absolute()
        return None

    def strip_local_paths(self) -> EncoderChoice:
        """Reduce local paths to their last component, since shared model files contain recipes."""
        if (weights := self.local_weights) is None:
            return self
        encoder = self.encoder
        if not self.encoder_weights:
            encoder = f"{encoder.partition(':')[0]}:{weights.name}"
        return self.model_copy(update={"encoder": encoder, "encoder_weights": weights.name})


class Recipe(FrozenModel):
    """A feature extraction configuration: an `EncoderChoice` resolved against loaded weights."""

    choice: EncoderChoice
    weights_hash: str
    layer: str
    image_size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    grid: int  # 0 for bags, which have any number of rows
    width: int
    precision: Precision
    pooled: bool = (
        False  # whether the encoder's pooled output follows the locations as an extra row
    )
    tuned_hash: str | None = None  # hash of the fine-tuned encoder weights
    version: int = 1
    bgr: bool = False  # whether the encoder expects BGR channel order
    revision: str | None = None  # hub commit hash, used to download the same weights again

    @classmethod
    def from_precomputed_features(cls, width: int) -> Recipe:
        """Create the recipe of user-supplied features, of which only the `width` is known."""
        return cls(
            choice=EncoderChoice(encoder=PRECOMPUTED_ENCODER),
            weights_hash="",
            layer="",
            image_size=0,
            interpolation="",
            mean=(),
            std=(),
            grid=0,
            width=width,
            precision="fp32",
            version=RECIPE_VERSION,
        )

    @property
    def input_type(self) -> InputType:
        if self.choice.encoder == PRECOMPUTED_ENCODER:
            return "feature files"
        return "slides" if self.choice.magnification else "images"

    @property
    def is_bag(self) -> bool:
        return not self.grid

    @property
    def shape(self) -> tuple[int, int]:
        """(L, D), with locations in row-major order. For a bag, L is the maximum row count."""
        return MAX_BAG_ROWS if self.is_bag else self.grid**2 + self.pooled, self.width

    @property
    def bytes_per_image(self) -> int:
        return 2 * self.shape[0] * self.width

    @property
    def name(self) -> str:
        """The directory name in the feature store. Equal names imply equal features."""
        fields = _select_name_fields(self.model_dump(exclude={"revision"}))
        digest = hashlib.sha256(to_json(fields)).hexdigest()
        encoder = re.sub(r"[^\w.]+", "-", self.choice.encoder)[-60:].lstrip(".")
        return f"{encoder}-{digest[:12]}"

    @property
    def family(self) -> str:
        """An identifier that is equal for recipes whose features are interchangeable."""
        return self.copy_with_precision("fp32").copy_with_version(1).name

    def copy_with_precision(self, precision: Precision) -> Recipe:
        if self.input_type == "feature files":  # precomputed, so the precision does not apply
            return self
        return self.model_copy(update={"precision": precision})

    def copy_with_version(self, version: int) -> Recipe:
        return self.model_copy(update={"version": version})

    def __str__(self) -> str:
        if self.input_type == "feature files":
            return f"{PRECOMPUTED_ENCODER} of width {self.width}"
        if self.input_type == "slides":
            return (
                f"{self.choice.encoder}, {self.image_size} px tiles at "
                f"{self.choice.magnification:g}x, width {self.width}, {self.precision}"
            )
        tuned_suffix = f" (fine-tuned, {self.tuned_hash[:6]})" if self.tuned_hash else ""
        version_suffix = f", version {self.version}" if self.version < RECIPE_VERSION else ""
        return (
            f"{self.choice.encoder}{tuned_suffix}, {self.image_size} px, "
            f"{self.grid} x {self.grid} x {self.width}, {self.precision}{version_suffix}"
        )


def check_encoder_options_apply(explicit_names: Collection[str], input_type: InputType) -> None:
    """Raise `UsageError` for an `EncoderChoice` option that has no effect on `input_type`."""
    inapplicable_names = {"images": {"magnification"}, "slides": {"grid"}}.get(
        input_type, set(explicit_names)
    )
    if names := inapplicable_names.intersection(explicit_names):
        raise UsageError(f"{format_flag(min(names))} does not apply to {input_type}.")


def _select_name_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _select_name_fields(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value != _VALUES_OMITTED_FROM_NAME.get(name)
    }
