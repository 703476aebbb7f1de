"""`evaluate`: runs a model on a dataset split, and scores its captions or answers."""

import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from capcli.annotations.source_files import TABLE_SUFFIXES
from capcli.api.keywords import expand_options
from capcli.api.run_groups import describe_unfinished_run
from capcli.config.decoding import DecodingConfig
from capcli.config.evaluation import CaptionMetricOptions, EvaluateOptions, ScoringOptions
from capcli.config.options import PathLike, to_list
from capcli.config.recipe import HF_PREFIX
from capcli.config.task import CAPTIONS, QUESTIONS
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.dataset.records import Record
from capcli.evaluation.baselines import retrieve_nearest_neighbor_captions, score_leave_one_out
from capcli.evaluation.blind_baseline import compare_with_blind_baseline, select_blind_text
from capcli.evaluation.bootstrap import Measurement
from capcli.evaluation.breakdown import compute_breakdown, get_column_values
from capcli.evaluation.captions import CaptionScorer, check_metrics
from capcli.evaluation.files import read_other_system
from capcli.evaluation.items import Item
from capcli.evaluation.leaks import LeakCheck, describe_selection_bias, exclude_leaked_records
from capcli.evaluation.lineage import find_run
from capcli.evaluation.permutation import PermutationResult
from capcli.evaluation.result import BlindBaseline, Evaluation, Example
from capcli.evaluation.scorer import Scorer, create_scorer
from capcli.features.provider import Environment
from capcli.inference.predictions import Caption, Query
from capcli.inference.predictor import Predictor
from capcli.models.loading import load_model
from capcli.models.model_file import Model
from capcli.outputs.overwrite_guard import Outputs
from capcli.outputs.results_file import (
    Cell,
    build_example_columns,
    check_results_path,
    write_results,
)
from capcli.report import check_report_path
from capcli.workspace.layout import ModelSource
from capcli.workspace.run import Run


@expand_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Generate captions or answers for a dataset split, and score them.

    Args:
        dataset: The dataset's name. Defaults to the model's dataset.
        model: A run name or model file, or a list for an ensemble. The other keywords are the
            flags of `capcli evaluate`.

    Returns:
        The scores, baselines and signature. `scores` is empty if there is nothing to score.

    Raises:
        CapcliError: The model, dataset or an option is invalid, or an output cannot be written.
    """
    check_metrics(options.metrics)
    job = _EvaluationJob(options)
    unfinished_runs = job.report_unfinished_runs()
    scored_records, kept_though_seen, selection_records = job.check_leaks()
    if selection_records:
        options.reporter.note(describe_selection_bias(len(selection_records)))
    file_systems = job.read_compared_files(scored_records)
    scorer = create_scorer(job.task, scored_records, options) if scored_records else None
    breakdown_values = (
        get_column_values(options.by, [record.fields for record in scored_records])
        if options.by
        else []
    )

    job.predictor.prepare_features(job.records)
    start_time = time.perf_counter()
    best_captions = dict(zip(job.records, job.predict(job.predictor, job.records), strict=True))
    decode_seconds = time.perf_counter() - start_time
    if scorer is None:
        job.write_results(best_captions, [], {})
        signature = "|".join(job.get_signature_parts())
        return Evaluation(
            0, {}, signature, unfinished_runs=unfinished_runs, decode_seconds=decode_seconds
        )

    captions = [best_captions[record] for record in scored_records]
    texts, other_systems = (
        [caption.text for caption in captions],
        job.collect_other_systems(scored_records, file_systems),
    )
    evaluation, measurement = scorer.evaluate_texts(
        texts,
        job.get_signature_parts(),
        other_systems,
        options.reporter,
        job.training_records,
        job.is_training_dataset,
    )
    if (permutation := evaluation.permutation) and not permutation.uses_image:
        options.reporter.note(
            "The permutation test does not show that the model uses the image: its outputs score "
            f"about as well against other examples' references (p = {permutation.p_value:.2f})."
        )
    example_scores = measurement.compute_example_scores()
    job.write_results(
        best_captions,
        scored_records,
        build_example_columns(example_scores, options.by, breakdown_values),
    )
    if options.baselines:
        evaluation.baselines.update(job.score_baselines(scorer, scored_records, texts))
    evaluation = replace(
        evaluation,
        perplexity=job.predictor.compute_perplexity(scored_records, job.decoding)
        if job.task is CAPTIONS
        else None,
        by=compute_breakdown(options.by, breakdown_values, measurement) if options.by else None,
        blind=job.evaluate_blind_baseline(scorer, measurement, permutation),
        seen_in_training=len(job.labeled_records) - len(scored_records),
        kept_though_seen=kept_though_seen,
        used_for_selection=len(selection_records),
        unfinished_runs=unfinished_runs,
        decode_seconds=decode_seconds,
    )
    if options.report is not None:
        job.write_report(Path(options.report), evaluation, example_scores, scored_records, captions)
    return evaluation


class _EvaluationJob:
    """The models, split and files of one evaluation. The constructor runs all fast checks."""

    def __init__(self, options: EvaluateOptions) -> None:
        self.options, self.reporter = options, options.reporter
        self.decoding, self.environment = (
            DecodingConfig.from_options(options),
            Environment.from_options(options),
        )
        self.paths, self.predictor, self.dataset = _load_models_and_dataset(
            options, self.environment
        )
        self.predictor.check_options(self.decoding)
        self.task, self.training_records = self.dataset.header.task, self.dataset.get_split("train")
        self.split = self.dataset.resolve_evaluation_split(
            options.split, options.output is not None, self.reporter
        )
        self.records = self.dataset.get_split(self.split)
        self.labeled_records = [record for record in self.records if record.captions]
        self._reject_inapplicable_options()
        self.compared_systems = to_list(options.against)
        self.compared_runs = {
            name: self._load_compared_model(name)
            for name in self.compared_systems
            if not self._is_results_file(name)
        }
        self.outputs = self._create_outputs()

    @property
    def is_training_dataset(self) -> bool:
        fingerprint = self.dataset.header.fingerprint
        return all(model.header.fingerprint == fingerprint for model in self.predictor.models)

    def report_unfinished_runs(self) -> list[str]:
        """Report each unfinished run among the models, and return their names."""
        runs = [run for run in map(find_run, self._get_models()) if run and not run.is_finished()]
        for run in runs:
            self.reporter.note(f"{describe_unfinished_run(run)} This is its best epoch so far.")
        return [run.name for run in runs]

    def check_leaks(self) -> LeakCheck:
        initial_models = {path: model.origin for path, model in self._get_models().items()}
        return exclude_leaked_records(
            self.labeled_records,
            self.dataset,
            initial_models,
            self.environment.workspace,
            self.reporter,
        )

    def read_compared_files(
        self, scored_records: Sequence[Record]
    ) -> dict[int, tuple[str, list[str]]]:
        """Return the texts of each `--against` file, by its index among those options."""
        return {
            index: read_other_system(
                name, list(map(Item.from_record, scored_records)), self.task, self.reporter
            )
            for index, name in enumerate(self.compared_systems)
            if self._is_results_file(name)
        }

    def collect_other_systems(
        self, scored_records: Sequence[Record], file_systems: dict[int, tuple[str, list[str]]]
    ) -> list[tuple[str, list[str]]]:
        """Return the name and texts of each `--against` system, running those that are models."""
        other_systems = dict(file_systems)
        for index, name in enumerate(self.compared_systems):
            if index not in other_systems:
                paths, predictor = self.compared_runs[name]
                predictor.prepare_features(scored_records)
                other_systems[index] = (
                    _format_model_names(paths),
                    [caption.text for caption in self.predict(predictor, scored_records)],
                )
        return [other_systems[index] for index in sorted(other_systems)]

    def predict(
        self, predictor: Predictor, records: Sequence[Record], images: Sequence[Record] = ()
    ) -> list[Caption]:
        """Return the best caption or answer per record. `images` replace the records' images."""
        pairs = zip(records, images or records, strict=True)
        queries, best_captions = (
            (Query(image, record.question, record.choices) for record, image in pairs),
            [],
        )
        with self.reporter.task(self.task.progress_label, len(records)) as advance:
            for prediction in predictor.predict(queries, self._get_decoding(predictor)):
                best_captions.append(prediction.best)
                advance(1)
        return best_captions

    def get_signature_parts(self) -> list[str]:
        """Return the parts of the score signature that describe the model and its decoding."""
        precisions = {
            name
            for provider in self.predictor.providers
            for name in provider.list_precisions(self.records)
        }
        recipes = [model.header.recipe for model in self.predictor.models if model.base]
        base_models = {
            f"{recipe.choice.encoder}@{(recipe.revision or recipe.weights_hash)[:12]}"
            for recipe in recipes
        }
        return [
            *(f"pretrained:{name.removeprefix(HF_PREFIX)}" for name in sorted(base_models)),
            f"split:{self.split}",
            self.decoding.apply_defaults(self.predictor.search_defaults).format_signature(),
            f"precision:{self.predictor.runtime.precision}",
            f"features:{'+'.join(sorted(precisions))}",
        ]

    def evaluate_blind_baseline(
        self, scorer: Scorer, measurement: Measurement, permutation: PermutationResult | None
    ) -> BlindBaseline | None:
        if not (isinstance(scorer, CaptionScorer) and self.training_records):
            return None
        text = select_blind_text(
            self.training_records, self.dataset.get_split("val"), scorer.tokenizer
        )
        uses_image = permutation is not None and permutation.uses_image
        return compare_with_blind_baseline(scorer, measurement, text, uses_image, self.reporter)

    def score_baselines(
        self, scorer: Scorer, scored_records: list[Record], texts: list[str]
    ) -> dict:
        if not isinstance(scorer, CaptionScorer):
            shuffled = self.predict(
                self.predictor,
                scored_records,
                random.Random(0).sample(scored_records, len(scored_records)),
            )
            return {
                "shuffled images": scorer.measure(
                    [caption.text for caption in shuffled]
                ).compute_scores()
            }
        baseline_scores = score_leave_one_out(scorer, texts, self.reporter)
        if self.training_records and self.split != "train":
            provider = self.predictor.providers[0]
            provider.prepare(self.training_records)
            neighbor_captions = retrieve_nearest_neighbor_captions(
                scored_records, self.training_records, provider.read, scorer.tokenize
            )
            baseline_scores["nearest neighbours"] = scorer.measure(
                neighbor_captions
            ).compute_scores()
        return baseline_scores

    def write_results(
        self,
        best_captions: dict[Record, Caption],
        scored_records: list[Record],
        columns: dict[str, Sequence[Cell]],
    ) -> None:
        nouns = f"{self.task.output_noun}s"
        if self.options.output is not None:
            cells = dict(zip(scored_records, zip(*columns.values(), strict=True), strict=True))
            rows = [
                (row_id, best_captions[record].text, *cells.get(record, [None] * len(columns)))
                for record in self.records
                for row_id in (record.id, *record.other_ids)
            ]
            write_results(self.outputs, Path(self.options.output), rows, self.task, list(columns))
            self.reporter.note(f"Wrote {len(rows):,} {nouns} to {self.options.output}.")
        if unscored_count := len(self.records) - len(self.labeled_records):
            self.reporter.note(f"{unscored_count:,} {nouns} have no references and no score.")

    def write_report(
        self,
        path: Path,
        evaluation: Evaluation,
        example_scores: dict[str, np.ndarray],
        records: list[Record],
        captions: list[Caption],
    ) -> None:
        from capcli.report.page import write_report  # Jinja2 is slow to import

        def compute_attention(indices: list[int]) -> list:
            selected = [records[i] for i in indices], [captions[i] for i in indices]
            return self.predictor.compute_attention(*selected, self.decoding)

        examples = list(
            map(Example.from_record, records, (caption.text for caption in captions), strict=True)
        )
        run = Run.from_model_path(Path(self.paths[0])) if len(self.paths) == 1 else None
        write_report(
            self.outputs,
            path,
            f"{_format_model_names(self.paths)} on {self.dataset.name} ({self.split})",
            evaluation,
            example_scores,
            examples,
            self.reporter,
            run.read_history() if run else [],
            compute_attention if self.predictor.has_attention else None,
        )

    def _get_models(self) -> dict[ModelSource, Model]:
        """Return the scored models and those of `--against`, by source."""
        return {
            path: model
            for paths, predictor in [(self.paths, self.predictor), *self.compared_runs.values()]
            for path, model in zip(paths, predictor.models, strict=True)
        }

    def _get_decoding(self, predictor: Predictor) -> DecodingConfig:
        """Return the decoding configuration, without the prompt unless the model is pretrained.

        This allows comparing a model trained from scratch with one that takes a prompt.
        """
        if predictor.is_pretrained:
            return self.decoding
        return self.decoding.model_copy(update={"prompt": None})

    def _reject_inapplicable_options(self) -> None:
        reject_options = self.options.reject_options
        if self.task is QUESTIONS:
            reject_options(
                CaptionMetricOptions.model_fields,
                "does not apply to questions, which have an accuracy",
            )
        if not self.labeled_records:
            reject_options(
                ScoringOptions.model_fields,
                f"needs references, and the {self.split} split has none",
            )
        if all(record.choices for record in self.records):
            self.decoding.reject_search_options("does not apply to multiple-choice questions")

    def _is_results_file(self, system: object) -> bool:
        """Return whether an `--against` value supplies texts, rather than naming a model."""
        is_path = isinstance(system, str | os.PathLike)
        return not is_path or Path(str(system)).suffix.lower() in (*TABLE_SUFFIXES, ".txt")

    def _load_compared_model(self, name: PathLike) -> tuple[list[ModelSource], Predictor]:
        paths = self.environment.workspace.find_models([name], self.reporter)
        predictor = Predictor.load(paths, self.environment, self.task)
        predictor.check_options(self._get_decoding(predictor))
        predictor.models[0].check_input_type(self.dataset.header.recipes[0], self.dataset.name)
        return paths, predictor

    def _create_outputs(self) -> Outputs:
        """Create the overwrite guard, and validate the `--output` and `--report` paths."""
        input_paths: list[object] = [self.environment.workspace.get_dataset_path(self.dataset.name)]
        for path in self._get_models():
            run = Run.from_model_path(Path(path))
            input_paths += run.files if run else [path]
        outputs = Outputs([*input_paths, *self.compared_systems], self.options.overwrite)
        if self.options.output is not None:
            check_results_path(outputs, Path(self.options.output))
        check_report_path(outputs, self.options.report)
        return outputs


def _load_models_and_dataset(
    options: EvaluateOptions, environment: Environment
) -> tuple[list[ModelSource], Predictor, Dataset]:
    """Load the models and the dataset. If one is not specified, infer it from the other."""
    workspace, reporter = environment.workspace, options.reporter
    names, dataset_name, task = to_list(options.model), options.dataset, CAPTIONS
    if not names:
        dataset_path = workspace.find_dataset(dataset_name, reporter)
        dataset_name, task = dataset_path.parent.name, DatasetHeader.read(dataset_path).task
    paths = workspace.find_models(names, reporter, task, dataset_name)
    models = [load_model(path, environment) for path in paths]
    if dataset_name is None and models[0].header.dataset in workspace.list_datasets():
        dataset_name = models[0].header.dataset
        reporter.note(f"Using the model's dataset, {dataset_name}.")
    dataset = Dataset.load(workspace.find_dataset(dataset_name, reporter))
    for model in models:
        model.check_input_type(dataset.header.recipes[0], dataset.name)
    return paths, Predictor.from_models(models, environment, dataset.header.task), dataset


def _format_model_names(sources: Sequence[ModelSource]) -> str:
    paths = map(Path, sources)
    return " + ".join((Run.from_model_path(path) or path).name for path in paths)
