"""Options of `preprocess`, and the registry of dataset readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from capcli.config.general import RuntimeOptions
from capcli.config.options import Help, Options, PathLike
from capcli.config.recipe import EncoderChoice
from capcli.config.task import CAPTIONS, QUESTIONS, Task


class ImageDirectoryOptions(Options):
    images: Annotated[
        PathLike | None, Help("Image directory.", "the annotation file's directory")
    ] = None


class KarpathySplitOptions(Options):
    karpathy: Annotated[
        PathLike | None, Help("Use the Karpathy splits from this dataset_coco.json file.")
    ] = None


class DownloadOptions(Options):
    download: Annotated[bool, Help("Download the dataset into ROOT first.")] = False


class GroupingOptions(Options):
    group_by: Annotated[
        str | None,
        Help(
            "Column of group ids, such as patients. The rows of a group stay in one split, and "
            "are resampled together for confidence intervals. none disables grouping.",
            "inferred",
        ),
    ] = None


class TableColumnOptions(Options):
    panel = "Input parsing"

    image_column: Annotated[
        str | None,
        Help(
            "Column that contains the image file names. If a case's views are in several columns, "
            "list them: A,B."
        ),
    ] = None
    case_column: Annotated[
        str | None,
        Help(
            "Column of case ids. Rows with the same value form one case. none treats each row "
            "separately.",
            "a study or case column",
        ),
    ] = None
    id_column: Annotated[
        str | None, Help("Column of record ids, which are included in the results.")
    ] = None
    split_column: Annotated[
        str | None, Help("Column that assigns each row to a split: train, val or test.")
    ] = None
    sheet: Annotated[
        str | None, Help("Worksheet to read from a workbook.", "the sheet with a table")
    ] = None
    encoding: Annotated[
        str | None, Help("Character encoding of text files, such as cp949.", "detected")
    ] = None


class CaptionColumnOptions(Options):
    panel = "Input parsing"

    caption_column: Annotated[str | None, Help("Column that contains the captions.")] = None
    text_files: Annotated[
        Literal["lines", "whole"] | None,
        Help(
            "How to read a sidecar .txt file: lines is one caption per line, whole is one caption "
            "per file.",
            "detected",
        ),
    ] = None


class QuestionColumnOptions(Options):
    panel = "Input parsing"

    question_column: Annotated[str | None, Help("Column that contains the questions.")] = None
    answer_column: Annotated[str | None, Help("Column that contains the answers.")] = None
    choice_column: Annotated[
        str | None, Help("Column that contains the multiple-choice options.")
    ] = None


class ReaderOptions(
    ImageDirectoryOptions,
    KarpathySplitOptions,
    DownloadOptions,
    GroupingOptions,
    TableColumnOptions,
    CaptionColumnOptions,
    QuestionColumnOptions,
):
    """The union of all readers' options. Each reader accepts a subset of these groups."""


@dataclass(frozen=True)
class ReaderSpec:
    """The declaration of one subcommand of `preprocess`."""

    function: str  # import path of the reader, which is imported lazily to keep `--help` fast
    summary: str
    example: str
    option_groups: tuple[type[Options], ...] = ()
    source: tuple[str, str] | None = None  # the argument's name and help text; None for ROOT
    has_official_splits: bool = True  # whether its splits define a public benchmark
    task: Task = CAPTIONS

    @property
    def accepts_multiple_sources(self) -> bool:
        return not self.has_official_splits


READERS = {
    "coco": ReaderSpec(
        "capcli.annotations.datasets.coco:read_coco",
        "COCO captions, in the layout of 2014 or 2017.",
        "data/coco --karpathy dataset_coco.json",
        (KarpathySplitOptions, DownloadOptions),
    ),
    "flickr8k": ReaderSpec(
        "capcli.annotations.datasets.flickr:read_flickr8k",
        "Flickr8k, in its original layout or Kaggle's.",
        "--download",
        (DownloadOptions,),
    ),
    "flickr30k": ReaderSpec(
        "capcli.annotations.datasets.flickr:read_flickr30k",
        "Flickr30k, in its original layout or Kaggle's.",
        "data/flickr30k",
    ),
    "karpathy": ReaderSpec(
        "capcli.annotations.datasets.karpathy:read_karpathy",
        "Any dataset in Karpathy's JSON format.",
        "dataset.json --images images",
        (ImageDirectoryOptions,),
        ("FILE", "The JSON file."),
    ),
    "custom": ReaderSpec(
        "capcli.annotations.datasets.custom:read_custom",
        "Your own images and captions.",
        "reports.csv --images slides --group-by patient",
        (ImageDirectoryOptions, GroupingOptions, CaptionColumnOptions, TableColumnOptions),
        ("SOURCE...", "Tables, workbooks, JSON, Parquet or tar files, or directories."),
        has_official_splits=False,
    ),
    "vqa": ReaderSpec(
        "capcli.annotations.datasets.vqa:read_questions",
        "Questions about images, with their answers.",
        "questions.csv --images images",
        (ImageDirectoryOptions, GroupingOptions, QuestionColumnOptions, TableColumnOptions),
        ("SOURCE...", "Tables, Visual7W's or VQA's files, or directories of them."),
        has_official_splits=False,
        task=QUESTIONS,
    ),
}


class VocabularyOptions(Options):
    panel = "Dataset"

    tokenizer: Annotated[
        Literal["word", "subword"] | None,
        Help(
            "Tokenizer type. subword preserves all letter case and punctuation.",
            "depends on the text",
        ),
    ] = None
    min_count: Annotated[
        int | None,
        Help(
            "Minimum word frequency. Rarer words become the unknown token. 1 also allows model "
            "files to list rare words, such as names.",
            "5, or less for small datasets",
        ),
        Field(ge=1),
    ] = None


class DatasetOptions(VocabularyOptions, EncoderChoice, RuntimeOptions):
    """Options that every subcommand of `preprocess` accepts."""

    panel = "Dataset"

    name: Annotated[str | None, Help("Dataset name.", "the subcommand's name")] = None
    limit: Annotated[int | None, Help("Maximum number of images per split."), Field(ge=1)] = None
    overwrite: Annotated[bool, Help("Overwrite a dataset even if runs were trained on it.")] = False


class PreprocessOptions(DatasetOptions, ReaderOptions):
    """All keywords of `preprocess`."""

    kind: Annotated[str, Help("Dataset format: the name of a subcommand.", choices=READERS)] = (
        Field(kw_only=False)
    )
    source: PathLike | Sequence[PathLike] | None = Field(default=None, kw_only=False)
