"""Collect the features that a model's out-of-distribution detector is fitted on."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capcli.config.task import CAPTIONS
from capcli.dataset.records import ImageBytes, Record
from capcli.errors import CapcliError
from capcli.features.encoding import load_verified_image
from capcli.features.provider import Case, Environment, FeatureProvider
from capcli.inference.predictor import FeatureSource
from capcli.media.images import resize_to_square
from capcli.models.model_file import Model
from capcli.models.ood_detection import OODDetector, compute_mean_features

_MAX_STORED_VIEWS, _MAX_VIEWS_TO_ENCODE = 6000, 1000
_CASES_PER_BATCH = 16
_COMPRESSION_SAMPLE_SIZE, _JPEG_QUALITIES = 64, (80, 50)


def fit_ood_detector(
    model: Model,
    training: Sequence[Record],
    validation: Sequence[Record],
    source: FeatureSource,
    environment: Environment,
) -> OODDetector | None:
    """Fit the detector's directions on `training`, and its threshold on held-out `validation`.

    Return None for a pretrained model, or if either split has too few images.
    """
    held_out = {record.key: record for record in validation}
    fit_records = list({r.key: r for r in training if r.key not in held_out}.values())
    if model.base or min(len(fit_records), len(held_out)) < CAPTIONS.min_validation_records:
        return None
    max_views = _MAX_STORED_VIEWS if isinstance(source, FeatureProvider) else _MAX_VIEWS_TO_ENCODE
    means = [
        _compute_mean_features(source, _subsample_records(records, max_views))
        for records in (fit_records, list(held_out.values()))
    ]
    shifts = means[0][:0]
    if model.header.recipe.input_type == "images":
        with suppress(CapcliError):  # the images or the encoder may be unavailable
            shifts = _compute_compression_shifts(model, fit_records, environment)
    return OODDetector.fit(means[0], means[1], shifts)


def _compute_compression_shifts(
    model: Model, records: list[Record], environment: Environment
) -> Tensor:
    """Return the feature differences (N, D) between sharp images and their JPEG versions.

    Without them, a model trained on small JPEGs would flag every sharp photo as
    out-of-distribution. Downscaling by half removes an image's existing compression artifacts, and
    a 2 x 2 tiling restores the encoder's input size.
    """
    recipe, sharp, compressed = model.header.recipe, [], []
    for index, record in enumerate(records[:: max(8, len(records) // _COMPRESSION_SAMPLE_SIZE)]):
        downscaled = resize_to_square(
            load_verified_image(record.views[0], recipe), recipe.image_size // 2, "bicubic"
        )
        sharp.append([image := Image.fromarray(np.tile(downscaled, (2, 2, 1)))])
        image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITIES[index % 2])
        compressed.append([ImageBytes(file.getvalue(), record.image.name)])
    provider = FeatureProvider(environment, recipe, model.tuned_weights)
    return _compute_mean_features(provider, sharp) - _compute_mean_features(provider, compressed)


def _subsample_records(records: list[Record], max_views: int) -> list[Record]:
    stride = math.ceil(sum(len(record.views) for record in records) / max_views)
    return records[:: max(1, min(stride, len(records) // 100))]


def _compute_mean_features(source: FeatureSource, cases: Sequence[Case]) -> Tensor:
    batches = (cases[i : i + _CASES_PER_BATCH] for i in range(0, len(cases), _CASES_PER_BATCH))
    return torch.cat(
        [compute_mean_features(cast(list, source.load_features(batch))) for batch in batches]
    )
