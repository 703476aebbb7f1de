"""Summary of a model file's metadata, read without importing torch."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from capcli.config.recipe import Recipe
from capcli.errors import DamagedFileError

_NON_PARAMETER_PREFIXES = (
    "training_",
    "validation_",
    "familiarity/",
    "feature_mean",
    "feature_scale",
    "baseline",
)


def describe_model(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["model"])
        settings, recipe = dict(header["config"]), Recipe.model_validate(header["recipe"])
        vocabulary = header.get("vocabulary")
        return {
            "task": "questions" if settings.pop("questions", False) else "captions",
            "reads": recipe.input_type,
            "features": str(recipe),
            "settings": settings | (header.get("search") or {}),
            "parameters": sum(
                math.prod(shape)
                for name, shape in shapes.items()
                if not name.startswith(_NON_PARAMETER_PREFIXES)
            ),
            "vocabulary": vocabulary and f"{len(vocabulary['tokens']):,} {vocabulary['kind']}s",
            "longest_text": header["longest_caption"],
            "dataset": header["dataset"],
            "training_images": shapes["training_images"][0],
            "terms": header.get("terms", []),
            "flags_unfamiliar": "familiarity/threshold" in shapes,
            "format_version": int(metadata["format_version"]),
            "bytes": path.stat().st_size,
        }
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(
            f"{path} is damaged, is not a capcli model, or requires a newer release of capcli."
        ) from error
