"""`compare`: scores of several runs on one split, grouped by configuration."""

from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from capcli.api.keywords import expand_options
from capcli.api.prediction_cache import get_cached_predictions
from capcli.api.run_groups import find_runs, group_runs, read_settings, select_differing_settings
from capcli.config.decoding import DecodingConfig
from capcli.config.evaluation import CaptionMetricOptions, CompareOptions
from capcli.config.model import ModelConfig
from capcli.config.options import to_list
from capcli.config.task import QUESTIONS
from capcli.dataset.dataset_file import Dataset
from capcli.errors import CapcliError, UsageError
from capcli.evaluation.bootstrap import MeanMeasurement
from capcli.evaluation.captions import check_metrics
from capcli.evaluation.leaks import describe_selection_bias
from capcli.evaluation.result import RunGroup, RunTable
from capcli.evaluation.scorer import create_scorer
from capcli.outputs.overwrite_guard import Outputs
from capcli.workspace.layout import Workspace
from capcli.workspace.model_summary import describe_model
from capcli.workspace.run import Run

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@expand_options(CompareOptions)
def compare(options: CompareOptions) -> RunTable:
    """Score runs on one split, and test each group of seeds against the first group.

    Args:
        runs: Run names or directories. Runs that differ only in their seed form one group.
            The keywords are the flags of `capcli compare`.

    Returns:
        Each group's mean scores, standard deviations and differences from the first group.

    Raises:
        CapcliError: A run or option is invalid, or the split has no examples to score.
    """
    workspace, reporter = Workspace(options.workspace), options.reporter
    check_metrics(options.metrics)
    DecodingConfig.from_options(options)
    named_runs = find_runs(to_list(options.runs), workspace)
    groups = group_runs(named_runs, reporter)
    runs = [run for members in groups.values() for run in members]
    if not runs:
        raise UsageError("Specify at least one run to compare.")
    outputs = Outputs([path for run in runs for path in run.files], options.overwrite)
    if options.plot is not None:
        if Path(options.plot).suffix.lower() not in _PLOT_SUFFIXES:
            raise UsageError(f"--plot {options.plot} must be a .png, .svg or .pdf file.")
        outputs.check_path(Path(options.plot))
    dataset = Dataset.load(
        workspace.find_dataset(options.dataset or runs[0].read_config().dataset, reporter)
    )
    if dataset.header.task is QUESTIONS:
        options.reject_options(CaptionMetricOptions.model_fields, "does not apply to questions")
    for run in runs:
        model_config = run.read_config().model
        if isinstance(model_config, ModelConfig) and model_config.task is not dataset.header.task:
            raise CapcliError(
                f"The run {run.name} {model_config.task.capability}, and the dataset "
                f"{dataset.name} contains {dataset.header.task.name}. "
                "Omit the run, or choose another --dataset."
            )
    split = _choose_split(dataset, options)
    records = [record for record in dataset.get_split(split) if record.captions]

    predictions = {run: get_cached_predictions(run, dataset, records, options) for run in runs}
    scored_indices = [
        i
        for i in range(len(records))
        if all(cached.texts[i] is not None for cached in predictions.values())
    ]
    if not scored_indices:
        raise CapcliError(
            f"Every {split} image was used to train or validate one of these runs. "
            "Choose another --dataset."
        )
    if excluded_count := len(records) - len(scored_indices):
        reporter.note(
            f"All scores exclude {excluded_count:,} examples that were used to train or "
            "validate a run."
        )
    selection_indices = {i for cached in predictions.values() for i in cached.selection_indices}
    if selection_count := len(selection_indices.intersection(scored_indices)):
        reporter.note(describe_selection_bias(selection_count))
    scorer = create_scorer(dataset.header.task, [records[i] for i in scored_indices], options)
    measurements = {
        run: scorer.measure([predictions[run].texts[i] or "" for i in scored_indices])
        for run in runs
    }
    means = [
        MeanMeasurement.from_members([measurements[run] for run in members])
        for members in groups.values()
    ]
    settings = select_differing_settings([read_settings(members[0]) for members in groups.values()])
    run_groups = [
        RunGroup(
            name,
            [run.name for run in members],
            group_settings,
            round(fmean(describe_model(run.model_path)["parameters"] for run in members)),
            fmean(map(_sum_train_seconds, members)),
            mean.compute_scores(),
            mean.compute_standard_deviations(),
            {} if mean is means[0] else mean.compare(means[0]),
            members[0].is_finished(),
        )
        for (name, members), mean, group_settings in zip(
            groups.items(), means, settings, strict=True
        )
    ]
    if options.plot is not None:
        from capcli.report.curves import plot_run_comparison  # matplotlib is slow to import

        histories = {
            name: [run.read_history() for run in members] for name, members in groups.items()
        }
        image_format, monitor = (
            Path(options.plot).suffix[1:].lower(),
            dataset.header.task.monitors[0],
        )
        outputs.write(Path(options.plot), plot_run_comparison(histories, monitor, image_format))
    decoding_signature = " or ".join(
        dict.fromkeys(cached.decoding for cached in predictions.values())
    )
    signature = [
        f"capcli:{version('capcli')}",
        *scorer.get_signature_parts(),
        f"split:{split}",
        decoding_signature,
    ]
    return RunTable(
        dataset.name,
        split,
        scorer.image_count,
        run_groups,
        "|".join(signature),
        seen_in_training=excluded_count,
        used_for_selection=selection_count,
        unfinished_runs=[run.name for run in named_runs if not run.is_finished()],
    )


def _sum_train_seconds(run: Run) -> float:
    return sum(epoch.train_seconds for epoch in run.read_history())


def _choose_split(dataset: Dataset, options: CompareOptions) -> str:
    """Return the split to score. It must have references, since `compare` writes no results."""
    splits = [split for split, count in dataset.header.captions.items() if count]
    if options.split in dataset.header.images.keys() - splits or (
        options.split is None and {"test", "val"}.isdisjoint(splits)
    ):
        advice = f"a --split from {', '.join(splits)}, or " if splits else ""
        raise CapcliError(
            f"{dataset.name} has no references in its {options.split or 'test'} split. "
            f"Choose {advice}another --dataset."
        )
    return dataset.resolve_evaluation_split(
        options.split, writes_results=False, reporter=options.reporter
    )
