"""Tables with no header, whose columns are inferred from their cells, and lists of plain texts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from capcli.annotations.rows import Row
from capcli.annotations.schema import roles
from capcli.annotations.schema.cell_parsing import are_questions, is_url, parse_captions
from capcli.annotations.source import Source
from capcli.media.views import is_source_name

_CELL_BOUNDARY = re.compile(r"[\t|]|[,;]\S")  # prose has a space after its commas
_ALTERNATIVE_SEPARATOR = re.compile(r"(?<=\S)#(?=\S)")


def infer_header(rows: Sequence[Sequence[str]], source: Source) -> list[str] | None:
    """Return column names for `rows`, or None if the first row is not recognizable as data."""
    first = rows[0]
    if (source.has_questions or source.content_type == "references") and (
        header := _infer_question_header(rows, source)
    ):
        return header
    if source.has_questions or not first:
        return None
    if is_source_name(first[0]):
        return build_caption_header(first)
    if len(first) == 2 and all(_is_image_cell(row[-1]) for row in rows[:2] if any(row)):
        return ["caption", "image"]
    return None


def build_caption_header(first_row: Sequence[str]) -> list[str]:
    """Return the column names of a row that starts with an image. Its caption may be numbered."""
    is_numbered = len(first_row) == 3 and first_row[1].strip().isdecimal()
    return ["image", "number", "caption"] if is_numbered else ["image", "caption"]


def split_alternative_answers(rows: list[Row], path: Path, source: Source) -> list[Row]:
    """Split each answer at `#`, which separates accepted answers in VQA-Med's files."""
    results = [
        replace(row, captions=tuple(_ALTERNATIVE_SEPARATOR.split(row.captions[0])))
        if len(row.captions) == 1
        else row
        for row in rows
    ]
    if results != rows:
        source.reporter.note(f"{path}: reading # in an answer as a separator of accepted answers.")
    return results


def are_plain_texts(lines: Sequence[str]) -> bool:
    """Return whether the lines are single texts, and not the rows of a table."""
    lines = [line for line in lines if line.strip()]
    return 2 * sum(bool(_CELL_BOUNDARY.search(line)) for line in lines) < len(lines)


def read_plain_texts(texts: list[tuple[int, str]], path: Path, source: Source) -> list[Row]:
    """Return a row with no id for each (line number, text), below any name of the column."""
    while texts and not texts[-1][1].strip():
        texts.pop()
    first = texts[0][1].strip()
    column = source.get_explicit_column(source.text_role)
    if column is None or not roles.match_explicit_name([first], column, source.text_role):
        source.reject_column_options("a file with one text per line")
    is_role_name = any(
        roles.match_known_names([first], r, False)[1] for r in ("prediction", "reference")
    )
    # pandas names an unnamed column 0.
    has_header = bool(column or is_role_name or re.fullmatch(r"0|\w+_\w+", first))
    return build_positional_rows((f"{path}, line {n}", text) for n, text in texts[has_header:])


def build_positional_rows(texts: Iterable[tuple[str, Any]]) -> list[Row]:
    return [Row(location, None, None, parse_captions(text, location)) for location, text in texts]


def _is_image_cell(cell: str) -> bool:
    """A delimiter before the file name shows that the line was split at the wrong character."""
    return is_url(cell.strip()) or (is_source_name(cell) and not re.search(r"[\t,;|]", cell))


def _infer_question_header(rows: Sequence[Sequence[str]], source: Source) -> list[str] | None:
    """Recognize an image, any other columns, a question and its answer, in this order."""
    width = len(rows[0])
    complete_rows = [row for row in rows if len(row) >= width]
    for index in range(max(1, width - 2), width):
        if are_questions(rows[0][index : index + 1]) and are_questions(
            [row[index] for row in complete_rows]
        ):
            has_answers = index < width - 1
            if not (has_answers or source.has_questions):
                return None
            others = [f"column {number}" for number in range(2, index + 1)]
            return ["image", *others, "question", "answer"][:width]
    return None
