"""Options of `evaluate`, `score` and `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation

from capcli.config.decoding import PromptOptions, SamplingOptions, SearchOptions
from capcli.config.general import (
    DatasetName,
    ModelSources,
    OverwriteOptions,
    ReporterOptions,
    ResultsFile,
    RuntimeOptions,
)
from capcli.config.options import Help, Options, PathLike
from capcli.config.preprocessing import (
    CaptionColumnOptions,
    QuestionColumnOptions,
    TableColumnOptions,
)

# A file, texts by image id, texts in the order of the references, or the rows of a table.
TextSource = (
    PathLike
    | Mapping[Any, str | Sequence[str]]
    | Sequence[str | Sequence[str]]
    | Sequence[dict[str, Any]]
)

DEFAULT_METRICS = ("bleu", "rouge", "cider")


def _normalize_metric_names(names: Any) -> Any:
    """Return a list of metric names. Display names such as CIDEr-D and ROUGE-L are accepted."""
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    return [str(name).lower().removesuffix("-d").removesuffix("-l") for name in names]


class CaptionMetricOptions(Options):
    panel = "Scores"

    metrics: Annotated[
        Sequence[str] | None,
        BeforeValidator(_normalize_metric_names),
        Help(
            "Comma-separated metrics: bleu, bleu-nobp (no brevity penalty), meteor, rouge, cider.",
            ",".join(DEFAULT_METRICS),
            cli_type=str,
        ),
    ] = None
    tokenizer: Annotated[
        Literal["auto", "ptb", "mixed", "char"],
        Help(
            "Tokenizer for scoring. ptb is the Penn Treebank tokenizer; mixed splits scripts "
            "without spaces into characters; char splits all text into characters."
        ),
    ] = "auto"


class ScoringOptions(CaptionMetricOptions):
    """Options that require references."""

    panel = "Scores"

    against: Annotated[
        TextSource | Sequence[TextSource] | None,
        SkipValidation,
        Help(
            "Run or results file to compare with in a paired significance test. Can be repeated.",
            cli_type=list[str],
        ),
    ] = None
    baselines: Annotated[
        bool,
        Help(
            "Also score baselines: nearest neighbors and human agreement for captions, or "
            "shuffled images for questions."
        ),
    ] = False
    by: Annotated[str | None, Help("Break down the scores by the values of this table column.")] = (
        None
    )
    report: Annotated[PathLike | None, Help("Write a self-contained HTML report to this file.")] = (
        None
    )


class SplitScoringOptions(ScoringOptions):
    panel = "Scores"

    split: Annotated[
        str | None, Help("Dataset split to evaluate: train, val, test or unlabelled.", "test")
    ] = None


class EvaluateOptions(
    SplitScoringOptions,
    PromptOptions,
    SearchOptions,
    SamplingOptions,
    OverwriteOptions,
    RuntimeOptions,
):
    """All keywords of `evaluate`."""

    dataset: DatasetName = Field(default=None, kw_only=False)
    model: ModelSources = None
    output: ResultsFile = None


class ReferenceGroupOptions(Options):
    panel = "Input parsing"

    group_by: Annotated[
        str | None,
        Help(
            "Column of group ids, such as patients. The rows of a group are resampled together "
            "for confidence intervals. none disables grouping.",
            "a patient or case column",
        ),
    ] = None


class ScoreOptions(
    SplitScoringOptions,
    QuestionColumnOptions,
    CaptionColumnOptions,
    TableColumnOptions,
    ReferenceGroupOptions,
    OverwriteOptions,
    ReporterOptions,
):
    """All keywords of `score`."""

    panel = "Scoring a predictions file"

    predictions: Annotated[
        TextSource,
        SkipValidation,
        Help(
            "File of predicted captions to score, without running a model.",
            flags=("--predictions",),
            cli_type=Path,
        ),
    ] = Field(kw_only=False)
    references: Annotated[
        TextSource | None,
        SkipValidation,
        Help(
            "File of reference captions, in any format that preprocess reads.",
            "the predictions file",
            ("--references",),
            cli_type=Path,
        ),
    ] = Field(default=None, kw_only=False)
    prediction_column: Annotated[str | None, Help("Column that contains the predictions.")] = None
    output: ResultsFile = None
    subset: Annotated[
        bool, Help("Score only the images that are in both the predictions and the references.")
    ] = False
    images: Annotated[PathLike | None, Help("Image directory, for --report.")] = None


class CompareOptions(CaptionMetricOptions, SearchOptions, OverwriteOptions, RuntimeOptions):
    """All keywords of `compare`."""

    runs: Annotated[
        Sequence[PathLike] | PathLike,
        SkipValidation,
        Help(
            "Runs to compare, or names that were passed to train --seeds. The first is the "
            "baseline.",
            cli_type=list[str],
        ),
    ] = Field(kw_only=False)
    dataset: Annotated[str | None, Help("Dataset to evaluate on.", "the first run's")] = None
    split: Annotated[str | None, Help("Dataset split to evaluate: train, val or test.", "test")] = (
        None
    )
    plot: Annotated[
        PathLike | None,
        Help("Plot the runs' training curves together in this .png, .svg or .pdf file."),
    ] = None
