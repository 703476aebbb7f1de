"""Batch sizes for inference."""

from collections.abc import Sequence

from capcli.config.decoding import DecodingConfig
from capcli.models.model_file import Model

_MAX_CACHE_BYTES = 2**28  # for one batch's keys and values; a decoding step holds two copies
_MAX_SCORING_BATCH_SIZE = 24


def choose_search_batch_size(
    models: Sequence[Model], decoding: DecodingConfig, default_max_length: int, on_cpu: bool
) -> int:
    """Return the number of images to decode in one batch."""
    max_hypotheses = 384 if on_cpu else 3072
    hypotheses_per_image = decoding.count if decoding.sample else decoding.beam
    tokens_per_image = hypotheses_per_image * (decoding.max_length or default_max_length)
    return _limit_batch_size(
        models, max_hypotheses // max(hypotheses_per_image, 3), tokens_per_image
    )


def choose_encoding_batch_size(models: Sequence[Model]) -> int:
    """Return the number of files per batch, small enough that the first captions appear quickly."""
    if models[0].header.recipe.input_type == "slides":
        return 1
    return 16 if models[0].base else 64


def choose_scoring_batch_size(
    models: Sequence[Model], captions: Sequence[Sequence[Sequence[int]]]
) -> int:
    """Return the number of images whose `captions` are scored in one batch."""
    tokens_per_image = max(
        len(image_captions) * max(map(len, image_captions)) for image_captions in captions
    )
    return _limit_batch_size(models, _MAX_SCORING_BATCH_SIZE, tokens_per_image)


def _limit_batch_size(models: Sequence[Model], max_images: int, tokens_per_image: int) -> int:
    """Return `max_images`, reduced if the key/value cache could exceed `_MAX_CACHE_BYTES`."""
    bytes_per_image = sum(
        model.decoder.cache_bytes_per_token * (model.header.recipe.shape[0] + tokens_per_image)
        for model in models
    )
    return max(
        1, min(max_images, _MAX_CACHE_BYTES // bytes_per_image) if bytes_per_image else max_images
    )
