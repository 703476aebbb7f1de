"""Post-training steps that update a run's saved model."""

from collections.abc import Sequence
from dataclasses import replace

from capcli.dataset.records import Record, has_long_texts
from capcli.dataset.training_images import TrainingImages
from capcli.evaluation.lineage import get_validation_images
from capcli.features.provider import Environment
from capcli.models.model_file import Model
from capcli.training.decoding_tuning import match_training_length, tune_decoding
from capcli.training.loop import Trainer
from capcli.training.ood_fitting import fit_ood_detector
from capcli.training.selection import is_large_enough


def run_post_training(
    trainer: Trainer, validation: Sequence[Record], environment: Environment
) -> None:
    """Tune decoding parameters for long texts, and fit the out-of-distribution detector."""
    training = trainer.loader.training_set.records
    has_reports = has_long_texts(training)
    # A pretrained model has no detector, since its domain is wider than its dataset.
    if trainer.model.base and not has_reports:
        return
    model = Model.load(trainer.run.model_path, environment)
    # The validator's encoder must have the saved model's weights.
    for name, weight in trainer.step.objective.get_tuned_encoder_parameters().items():
        weight.detach().copy_(model.tuned_weights[name])
    if has_reports:
        validator, reporter, validation_images = (
            trainer.validator,
            trainer.reporter,
            model.validation_images,
        )
        if is_large_enough(validation, model.task):
            search = tune_decoding(model, validator, reporter)
            validation_images = get_validation_images(
                model.origin, environment.workspace, trainer.run.model_path
            )
            validation_images |= TrainingImages.from_records(validation)
        else:
            search = match_training_length(model, validator, training, reporter)
        header = model.header.model_copy(update={"search": search})
        model = replace(model, header=header, validation_images=validation_images)

    def fit_detector_and_save() -> None:
        familiarity = fit_ood_detector(
            model, training, validation, trainer.validator.features, environment
        )
        replace(model, ood_detector=familiarity).save(trainer.run.model_path)

    environment.process_group.run_on_main(fit_detector_and_save)
