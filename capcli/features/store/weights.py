"""Registry of the local paths of encoder weights. Recipes contain only the file name."""

import os
from pathlib import Path

from capcli.config.options import PathLike
from capcli.config.recipe import EncoderChoice, Recipe
from capcli.errors import CapcliError
from capcli.media.images import compute_content_key
from capcli.workspace.files import write_atomically


def register_weights_path(store: Path, recipe: Recipe, choice: EncoderChoice) -> None:
    if choice.local_weights:
        write_atomically(_get_entry_path(store, recipe), os.fsencode(choice.local_weights))


def resolve_weights_path(
    store: Path, recipe: Recipe, weights_path: PathLike | None = None
) -> EncoderChoice:
    """Return the recipe's encoder choice, with the full path of any local weights.

    `weights_path` overrides the registered path. Raises `CapcliError` if the weights are not found.
    """
    choice, entry_path = recipe.choice, _get_entry_path(store, recipe)
    if weights_path is None and choice.encoder_weights:
        # Version 1 recipes contain the full path.
        weights_path = (
            os.fsdecode(entry_path.read_bytes()) if entry_path.exists() else choice.encoder_weights
        )
        if not (Path(weights_path).is_absolute() and Path(weights_path).exists()):
            raise CapcliError(
                f"The weights of the encoder {choice.encoder} were not found at {weights_path}. "
                "Specify their path with --encoder-weights."
            )
    return (
        choice
        if weights_path is None
        else choice.model_copy(update={"encoder_weights": str(weights_path)})
    )


def inherit_encoder_choice(
    store: Path, recipe: Recipe, overrides: dict[str, object]
) -> EncoderChoice:
    """Return the encoder choice of `recipe`, with the fields in `overrides` replaced."""
    base_choice = (
        recipe.choice if "encoder_weights" in overrides else resolve_weights_path(store, recipe)
    )
    return EncoderChoice.model_validate(base_choice.model_dump() | overrides)


def _get_entry_path(store: Path, recipe: Recipe) -> Path:
    return store / "weights" / f"{compute_content_key(recipe.weights_hash.encode())[:32]}.txt"
