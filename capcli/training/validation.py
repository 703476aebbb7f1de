"""Validate a model between epochs by decoding and scoring its outputs."""

from collections.abc import Sequence

from capcli.config.decoding import DecodingConfig
from capcli.config.task import Task
from capcli.dataset.records import Record
from capcli.evaluation.metrics.diversity import compute_top_caption_fraction
from capcli.evaluation.scorer import create_scorer
from capcli.inference.predictions import Caption, Query
from capcli.inference.predictor import FeatureSource, Predictor
from capcli.models.model_file import Model
from capcli.runtime.device import Runtime
from capcli.runtime.process_group import ProcessGroup
from capcli.workspace.run import ValidationResult


class Validator:
    """Scores a model on the validation records, which are partitioned among the ranks."""

    def __init__(
        self,
        records: Sequence[Record],
        task: Task,
        features: FeatureSource,
        runtime: Runtime,
        process_group: ProcessGroup,
    ) -> None:
        self.records, self.features, self._runtime, self._process_group = (
            records,
            features,
            runtime,
            process_group,
        )
        self._scorer = create_scorer(task, records)

    def __call__(self, model: Model) -> ValidationResult:
        """Score `model` with greedy decoding. The decoder is left in eval mode."""
        texts = [
            captions[0].text
            for captions in self.decode(model, self.records, DecodingConfig(beam=1))
        ]
        scores = self._scorer.measure(texts).compute_scores()
        return ValidationResult(
            validation=scores, commonest_caption_share=compute_top_caption_fraction(texts)
        )

    def decode(
        self, model: Model, records: Sequence[Record], decoding: DecodingConfig
    ) -> list[list[Caption]]:
        predictor = Predictor([model], self._runtime, {model.header.recipe: self.features})

        def predict(shard: Sequence[Record]) -> list[list[Caption]]:
            return [
                prediction.captions
                for prediction in predictor.predict(map(Query.from_record, shard), decoding)
            ]

        return self._process_group.map(predict, records)
