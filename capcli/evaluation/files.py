"""Reading predictions and references from files, mappings and lists, and aligning them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from capcli.annotations.datasets.custom import read_custom_rows
from capcli.annotations.datasets.vqa import read_question_rows
from capcli.annotations.formats.detection import read_rows
from capcli.annotations.path_resolver import ImageLocator
from capcli.annotations.rows import Row
from capcli.annotations.source import NOT_USED, QuestionDataError, Source
from capcli.config.evaluation import (
    CaptionMetricOptions,
    ReferenceGroupOptions,
    ScoreOptions,
    TextSource,
)
from capcli.config.preprocessing import (
    CaptionColumnOptions,
    QuestionColumnOptions,
    TableColumnOptions,
)
from capcli.config.task import CAPTIONS, QUESTIONS, Task
from capcli.errors import CapcliError, UsageError, format_truncated_list
from capcli.evaluation.alignment import align_predictions, infer_split
from capcli.evaluation.in_memory import convert_to_rows
from capcli.evaluation.items import Item, gather_caption_items
from capcli.progress import SILENT, Reporter

_CONTENT_BY_TASK: dict[Task, Literal["predictions", "answers"]] = {
    CAPTIONS: "predictions",
    QUESTIONS: "answers",
}


class AlignedTexts(NamedTuple):
    """The items to score, with their predictions in the same order."""

    task: Task
    items: list[Item]
    texts: list[str]
    split: str
    line_count: int | None  # of the references, if they have no ids and align by position


class _Inputs(NamedTuple):
    rows: list[Row]  # the predictions
    items: list[Item]
    line_count: int | None = None


def read_aligned_texts(options: ScoreOptions) -> AlignedTexts:
    """Read the predictions and the references, and infer the task from the references."""
    reporter, split = options.reporter, options.split
    references = options.references
    if references is None:
        if not isinstance(options.predictions, str | os.PathLike):
            raise UsageError("Predictions in a mapping or a list need references.")
        references = options.predictions
    task, (rows, items, line_count) = _read_inputs(references, options)
    name = describe_input(options.predictions)
    rows = _assign_line_numbers(rows, line_count, name)
    if line_count is not None:
        reporter.note(f"The texts have no ids, so all {line_count:,} are paired by position.")

    if split is None and (split := infer_split(rows, items, task)):
        reporter.note(
            f"Scoring the references' {split} split. Use --split to select another split, or all."
        )
    if split not in (None, "all"):
        rows = [row for row in rows if row.split in (None, split)]
        items = [item for item in items if item.split == split]
        if not items:
            raise CapcliError(
                f"{describe_input(references)} has no {task.output_noun}s in a split named {split}."
            )
    texts = align_predictions(
        rows,
        items,
        task,
        name,
        allow_missing=options.subset,
        allow_extra=options.subset,
        reporter=reporter,
    )
    if len(texts) < len(items):
        noun = "questions" if task is QUESTIONS else "images that have references"
        reporter.note(f"Scoring {len(texts):,} of the {len(items):,} {noun}.")
    if empty_ids := [items[index].id for index, text in texts.items() if not text]:
        reporter.note(
            f"The predictions for {format_truncated_list(empty_ids)} are empty. "
            "They are included in the scores."
        )
    scored_items = [items[index] for index in texts]
    return AlignedTexts(task, scored_items, list(texts.values()), split or "all", line_count)


def read_other_system(
    predictions: TextSource,
    items: Sequence[Item],
    task: Task,
    reporter: Reporter,
    line_count: int | None = None,
) -> tuple[str, list[str]]:
    """Return the name of an `--against` input, and its prediction for each of `items`."""
    name = describe_input(predictions)
    rows = _assign_line_numbers(read_predictions(predictions, task, reporter), line_count, name)
    texts = align_predictions(rows, items, task, name, allow_extra=True, reporter=reporter)
    return name, list(texts.values())


def read_predictions(predictions: TextSource, task: Task, reporter: Reporter) -> list[Row]:
    """Read predictions that no column option applies to."""
    source = Source(path=Path(), reporter=reporter, available_options=frozenset())
    return _read_texts(predictions, source.copy_with(content_type=_CONTENT_BY_TASK[task]))


def describe_input(texts: TextSource) -> str:
    if isinstance(texts, str | os.PathLike):
        return Path(texts).name
    return "The mapping" if isinstance(texts, Mapping) else "The list"


def _read_inputs(references: TextSource, options: ScoreOptions) -> tuple[Task, _Inputs]:
    is_one_file = _is_same_file(options.predictions, references)
    if not options.get_explicit_options(QuestionColumnOptions):
        with suppress(QuestionDataError):
            read_captions = _read_caption_file if is_one_file else _read_caption_inputs
            return CAPTIONS, read_captions(references, options)
    return QUESTIONS, _read_answer_inputs(references, options, is_one_file)


def _read_caption_inputs(references: TextSource, options: ScoreOptions) -> _Inputs:
    reference_rows = _read_texts(references, _create_reference_source(options))
    items, line_count = _gather_items(reference_rows, options.reporter)
    if not items:
        advice = " Try --caption-column." if isinstance(references, str | os.PathLike) else ""
        raise CapcliError(f"{describe_input(references)} contains no captions.{advice}")
    source = _create_prediction_source(options, CAPTIONS, is_one_file=False)
    return _Inputs(_read_texts(options.predictions, source), items, line_count)


def _read_caption_file(file: TextSource, options: ScoreOptions) -> _Inputs:
    """Read predictions and references from one file. No column may serve as both."""
    prediction_source = _create_prediction_source(options, CAPTIONS, is_one_file=True)
    same_column_error = CapcliError(
        f"{file} would be scored against itself. Pass --references as another file, or "
        "name both of its columns, with --prediction-column and --caption-column."
    )
    try:
        rows = _read_texts(file, prediction_source)
        if not (prediction_columns := tuple(prediction_source.columns.get("prediction", ()))):
            raise same_column_error
    except CapcliError:
        # A file of answers fails as captions, and only a read of references reports that.
        _raise_if_answers(file, options)
        raise
    source = _create_reference_source(options).copy_with(reserved_columns=prediction_columns)
    items, line_count = _gather_items(_read_texts(file, source), options.reporter)
    if not items or set(prediction_columns) & set(source.columns["reference"]):
        raise same_column_error
    if line_count is None:  # a row for each reference repeats the prediction
        rows = list({(r.images, r.id, r.split, r.captions): r for r in rows if r.captions}.values())
    return _Inputs(rows, items, line_count)


def _raise_if_answers(file: TextSource, options: ScoreOptions) -> None:
    try:
        _read_texts(file, _create_reference_source(options).copy_with(reporter=SILENT))
    except QuestionDataError:
        raise
    except CapcliError:
        return


def _read_answer_inputs(
    references: TextSource, options: ScoreOptions, is_one_file: bool
) -> _Inputs:
    options.reject_options(
        [*CaptionMetricOptions.model_fields, "baselines", "text_files"], "does not apply to answers"
    )
    if not isinstance(references, str | os.PathLike):
        raise UsageError("Answers are scored against a file that has their questions.")
    prediction_source = _create_prediction_source(options, QUESTIONS, is_one_file)
    rows = _read_texts(options.predictions, prediction_source)
    column_options = options.get_explicit_options(
        TableColumnOptions, QuestionColumnOptions, ReferenceGroupOptions
    )
    column_options.setdefault("answer_column", options.caption_column)
    source = Source(
        path=Path(references),
        content_type="questions",
        reporter=options.reporter,
        reserved_columns=tuple(prediction_source.columns.get("prediction", ()))
        if is_one_file
        else (),
        images=options.images,
        **column_options,
    )
    question_rows = read_question_rows(source, ImageLocator(source.get_image_directory()))
    if not any(row.captions for row in question_rows):
        raise CapcliError(
            f"{describe_input(references)} contains no reference answers. Name their column with "
            "--answer-column, or another file with --references."
        )
    return _Inputs(rows, list(map(Item.from_question_row, question_rows)))


def _create_reference_source(options: ScoreOptions) -> Source:
    column_options = options.get_explicit_options(
        TableColumnOptions, CaptionColumnOptions, ReferenceGroupOptions
    )
    return Source(
        path=Path(), content_type="references", reporter=options.reporter, **column_options
    )


def _create_prediction_source(options: ScoreOptions, task: Task, is_one_file: bool) -> Source:
    """Create the source. Column options apply only if the file also contains the references."""
    source = Source(
        path=Path(),
        content_type=_CONTENT_BY_TASK[task],
        reporter=options.reporter,
        caption_column=options.prediction_column,
    )
    if not is_one_file:
        return source.copy_with(available_options=frozenset({"caption_column"}))
    column_options = options.get_explicit_options(TableColumnOptions) | {"case_column": None}
    return source.copy_with(**column_options, question_column=options.question_column)


def _read_texts(texts: TextSource, source: Source) -> list[Row]:
    if not isinstance(texts, str | os.PathLike):
        return convert_to_rows(texts, source)
    if source.has_questions:
        return read_rows(Path(texts), source)
    rows = read_custom_rows(source.copy_with(path=Path(texts)))
    role = source.text_role
    if source.skipped:
        source.reporter.note(
            f"Skipped files: {format_truncated_list([entry.path for entry in source.skipped], 3)}."
        )
    if source.columns.get(role) and source.columns.get(NOT_USED):
        source.reporter.note(
            f"Reading the {role}s in {texts} from its column {', '.join(source.columns[role])}."
        )
    return rows


def _gather_items(rows: list[Row], reporter: Reporter) -> tuple[list[Item], int | None]:
    line_count = len(rows) if _lacks_ids(rows) else None
    numbered_rows = _assign_line_numbers(rows, line_count, "The references")
    return gather_caption_items(numbered_rows, reporter), line_count


def _assign_line_numbers(rows: list[Row], line_count: int | None, name: str) -> list[Row]:
    """Number `rows` from 1 if neither they nor the references, of `line_count` lines, have ids."""
    if _lacks_ids(rows) != (line_count is not None):
        with_ids, without_ids = (
            ("the references", name) if line_count is None else (name, "the references")
        )
        raise CapcliError(
            f"There are ids or file names in {with_ids} and none in {without_ids}, so their texts "
            "cannot be paired. Add an id to each text: an `id` or `image` column in a file, or a "
            "key in a mapping."
        )
    if line_count is None:
        return rows
    if len(rows) != line_count:
        raise CapcliError(
            f"{name} has {len(rows):,} texts and the references have {line_count:,}. Texts without "
            "ids are paired by position, so make the counts equal, or add ids to both."
        )
    return [replace(row, id=line_number) for line_number, row in enumerate(rows, 1)]


def _lacks_ids(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(row.image is None and row.id is None for row in rows)


def _is_same_file(first: TextSource, second: TextSource) -> bool:
    if not (isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike)):
        return False
    return Path(first).exists() and Path(second).exists() and Path(first).samefile(second)
