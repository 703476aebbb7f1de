"""Decide whether a validation split may select a model or its decoding parameters."""

from collections.abc import Sequence

from capcli.config.decoding import DecodingConfig
from capcli.config.recipe import Recipe
from capcli.config.task import CAPTIONS, Task
from capcli.dataset.records import Record
from capcli.features.provider import Environment, FeatureProvider
from capcli.models.model_file import Model
from capcli.training.validation import Validator

_SAMPLE_SIZE = 20
_MIN_REPRODUCED_FRACTION = 0.25
_MIN_REPRODUCED_TEXTS = 3  # distinct ones: any model reproduces a dataset's most frequent text


def is_large_enough(validation: Sequence[Record], task: Task) -> bool:
    """Return whether `validation` is large enough for score differences to exceed noise."""
    image_count = len({record.key for record in validation})
    return (
        image_count >= CAPTIONS.min_validation_records
        and len(validation) >= task.min_validation_records
    )


def is_model_output(
    validation: Sequence[Record], model: Model, recipe: Recipe, environment: Environment
) -> bool:
    """Return whether many of the references are `model`'s own captions, left uncorrected.

    Such references favor `model` over every model that has learned the corrections.
    """
    records = [r for r in validation if len(r.captions) == 1 and not r.question]
    if len(records) < len(validation) / 2:
        return False
    records = records[:: max(1, len(records) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]
    provider = FeatureProvider(environment, recipe, model.tuned_weights)
    provider.prepare(records)
    validator = Validator(
        records, model.task, provider, environment.runtime, environment.process_group
    )
    outputs = validator.decode(model, records, DecodingConfig())
    reproduced = [
        captions[0].text
        for record, captions in zip(records, outputs, strict=True)
        if captions[0].text == record.captions[0]
    ]
    return (
        len(reproduced) >= _MIN_REPRODUCED_FRACTION * len(records)
        and len(set(reproduced)) >= _MIN_REPRODUCED_TEXTS
    )
