"""`score`: scores any system's captions or answers. It does not import torch."""

import os
from dataclasses import replace
from pathlib import Path

from capcli.annotations.path_resolver import ImageLocator
from capcli.api.keywords import expand_options
from capcli.config.evaluation import ScoreOptions
from capcli.config.options import to_list
from capcli.dataset.records import View
from capcli.errors import UsageError
from capcli.evaluation.baselines import score_leave_one_out
from capcli.evaluation.breakdown import compute_breakdown, get_column_values
from capcli.evaluation.captions import CaptionScorer, check_metrics
from capcli.evaluation.files import describe_input, read_aligned_texts, read_other_system
from capcli.evaluation.items import Item
from capcli.evaluation.result import Evaluation, Example
from capcli.evaluation.scorer import create_scorer
from capcli.media.views import list_view_paths
from capcli.outputs.overwrite_guard import Outputs
from capcli.outputs.results_file import build_example_columns, check_results_path, write_results
from capcli.report import check_report_path


@expand_options(ScoreOptions)
def score(options: ScoreOptions) -> Evaluation:
    """Score predictions against references.

    Args:
        predictions: A file, a mapping from image ids to texts, or a list.
        references: The same forms. Two lists of texts are paired by position. If omitted, the
            references are read from the predictions file.

    Raises:
        CapcliError: An input cannot be read or aligned, or an option is invalid.
    """
    reporter, compared_systems = options.reporter, to_list(options.against)
    check_metrics(options.metrics)
    outputs = Outputs(
        [options.predictions, options.references, *compared_systems], options.overwrite
    )
    check_report_path(outputs, options.report)
    if options.images is not None and options.report is None:
        raise UsageError("--images needs --report, which displays the images.")
    if options.output is not None:
        check_results_path(outputs, Path(options.output))

    task, items, texts, split, line_count = read_aligned_texts(options)
    other_systems = [
        read_other_system(system, items, task, reporter, line_count) for system in compared_systems
    ]
    breakdown_values = (
        get_column_values(options.by, [item.fields for item in items]) if options.by else []
    )
    scorer = create_scorer(task, [item.to_record() for item in items], options)
    signature_parts = [f"split:{split}", "decoding:unknown"]
    evaluation, measurement = scorer.evaluate_texts(texts, signature_parts, other_systems, reporter)
    example_scores = measurement.compute_example_scores()
    if options.by:
        evaluation = replace(
            evaluation, by=compute_breakdown(options.by, breakdown_values, measurement)
        )
    if options.baselines and isinstance(scorer, CaptionScorer):
        evaluation.baselines.update(score_leave_one_out(scorer, texts, reporter))
    if options.output is not None:
        columns = build_example_columns(example_scores, options.by, breakdown_values)
        rows = zip((item.id for item in items), texts, *columns.values(), strict=True)
        write_results(outputs, Path(options.output), rows, task, list(columns))
    if options.report is not None:
        from capcli.report.page import write_report  # Jinja2 is slow to import

        locator = _create_locator(options) if line_count is None else None
        examples = [
            Example(item.id, _locate_views(item, locator), text, item.captions, item.question)
            for item, text in zip(items, texts, strict=True)
        ]
        title = describe_input(options.predictions)
        write_report(
            outputs, Path(options.report), title, evaluation, example_scores, examples, reporter
        )
    return evaluation


def _create_locator(options: ScoreOptions) -> ImageLocator | None:
    if options.images is not None:
        return ImageLocator(Path(options.images))
    references = options.predictions if options.references is None else options.references
    if not isinstance(references, str | os.PathLike):
        return None
    return ImageLocator(Path(references) if Path(references).is_dir() else Path(references).parent)


def _locate_views(item: Item, locator: ImageLocator | None) -> list[View]:
    """Return views with no key, since a references file records no hash of its images."""
    if locator is None:
        return []
    paths = (
        locator.find_path(name, "--report", item.split) for name in item.files or [str(item.id)]
    )
    return list(map(View, list_view_paths(paths)))
