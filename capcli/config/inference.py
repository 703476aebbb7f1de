"""Options of `caption`, `ask`, `export` and `serve`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from capcli.config.decoding import (
    CaptionCountOptions,
    PromptOptions,
    SamplingOptions,
    SearchOptions,
)
from capcli.config.general import (
    GeneralOptions,
    LocalWeightsOptions,
    ModelSources,
    OverwriteOptions,
    ResultsFile,
    RuntimeOptions,
)
from capcli.config.options import Help, PathLike
from capcli.config.preprocessing import GroupingOptions, ImageDirectoryOptions, TableColumnOptions


class DecodingOptions(PromptOptions, SearchOptions, CaptionCountOptions, SamplingOptions):
    """The decoding options of a caption."""


class StreamOptions(DecodingOptions):
    """The decoding options, and whether to return attention maps."""

    attention: bool = Field(default=False, kw_only=False)


class CaptionKeywords(DecodingOptions):
    """The keywords of `Captioner.caption`."""

    case: bool = False


class StreamKeywords(StreamOptions, CaptionKeywords):
    """The keywords of `Captioner.stream`."""


class AnswerOptions(PromptOptions, SearchOptions, SamplingOptions):
    """The arguments of `Answerer.ask`."""

    question: Annotated[str, SkipValidation] = Field(kw_only=False)
    choices: Annotated[Sequence[str], SkipValidation] = Field(default=(), kw_only=False)
    attention: bool = Field(default=False, kw_only=False)


class _ImageInferenceOptions(OverwriteOptions, RuntimeOptions):
    model: ModelSources = None
    attention: Annotated[PathLike | None, Help("Write attention map images to this directory.")] = (
        None
    )


class CaseTableOptions(TableColumnOptions, GroupingOptions, ImageDirectoryOptions):
    panel = "Input parsing"

    split: Annotated[
        Literal["train", "val", "test"] | None,
        Help("Caption only the table rows of this split.", "all"),
    ] = None


class CaptionOptions(_ImageInferenceOptions, DecodingOptions, CaseTableOptions):
    """The flags of `capcli caption`."""

    sources: Annotated[
        list[PathLike],
        Help(
            "Images, slides or feature files, directories of them, or a table of cases. Use - to "
            "read from stdin."
        ),
    ] = Field(kw_only=False)
    case: Annotated[
        bool, Help("Treat the files as the views of one case, or each directory as one case.")
    ] = False
    output: ResultsFile = None
    sidecars: Annotated[
        bool,
        Help(
            "Write each caption to a sidecar file NAME.txt next to its image, unless the image "
            "already has a sidecar text file."
        ),
    ] = False
    overwrite_sidecars: Annotated[
        bool, Help("With --sidecars, also overwrite existing sidecar files.")
    ] = False


class AskOptions(_ImageInferenceOptions, PromptOptions, SearchOptions, SamplingOptions):
    """The flags of `capcli ask`."""

    image: Annotated[
        PathLike,
        Help("An image, a slide, a feature file, or a directory with the views of one case."),
    ] = Field(kw_only=False)
    question: Annotated[str, Help("The question, in quotes.")] = Field(kw_only=False)
    view: Annotated[
        list[str] | None, Help("Additional view (file) of the same case. Can be repeated.")
    ] = None
    choice: Annotated[
        list[str] | None,
        Help("Candidate answer for multiple choice. Repeat the option, and the model selects one."),
    ] = None


class ExportOptions(OverwriteOptions, LocalWeightsOptions, GeneralOptions):
    """All keywords of `export`."""

    output: Annotated[
        PathLike, Help("Path of the ONNX file to write.", flags=("--output", "-o"))
    ] = Field(default="model.onnx", kw_only=False)
    model: Annotated[
        PathLike | None,
        Help(
            "Model to export: a run name or a model file.",
            "the most recent",
            ("--model", "-m"),
            cli_type=str,
        ),
    ] = Field(default=None, kw_only=False)


class ServeOptions(PromptOptions, RuntimeOptions):
    """The flags of `capcli serve`."""

    model: ModelSources = None
    host: Annotated[
        str, Help("Address to listen on. An address other than loopback requires --token.")
    ] = "127.0.0.1"
    port: Annotated[
        int, Help("Port to listen on. 0 selects a free port."), Field(ge=0, le=65535)
    ] = 8000
    token: Annotated[
        str | None,
        Help("Bearer token that requests must send for authentication.", "$CAPCLI_TOKEN"),
    ] = None
