"""Conversion of a table's entries to rows, according to the column roles."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from capcli.annotations.rows import Row
from capcli.annotations.schema import roles
from capcli.annotations.schema.case_merging import merge_case_rows
from capcli.annotations.schema.cell_parsing import (
    deserialize_cell,
    format_cell,
    normalize_id,
    parse_captions,
    parse_file_names,
    parse_scalar,
    parse_split,
)
from capcli.annotations.schema.column_inference import (
    check_unused_text_columns,
    find_columns,
    is_categorical_column,
    is_question_table,
)
from capcli.annotations.schema.entries import Entries, flatten_entries
from capcli.annotations.schema.image_ids import assign_image_ids
from capcli.annotations.source import NOT_USED, QuestionDataError, Source
from capcli.dataset.records import Fields, is_caption
from capcli.errors import CapcliError


def extract_rows(
    entries: Entries, source: Source, location: str, has_external_captions: bool = False
) -> list[Row]:
    """Convert `entries` to rows, and record the used and unused columns in `source.columns`.

    `has_external_captions` means that the captions are in another table, as in COCO's format.
    """
    entries = flatten_entries(entries, source)
    header = dict.fromkeys(chain.from_iterable(cells for _, cells in entries))
    if not (names := [name for name in header if roles.normalize_name(name)]):
        return []
    if source.content_type == "references" and is_question_table(names, entries, source):
        raise QuestionDataError(f"{location} contains answers to questions, and no captions.")
    columns = find_columns(names, entries, source, location, has_external_captions)
    case_columns = columns.pop("case", [])
    used = {name for role_columns in columns.values() for name in role_columns}
    unused = [name for name in names if name not in used and name not in source.reserved_columns]
    if not has_external_captions and source.content_type not in ("sources", "questions"):
        check_unused_text_columns(columns[source.text_role], unused, entries, source)
    first_column = {role: next(iter(role_columns), None) for role, role_columns in columns.items()}
    parser = _RowParser(
        columns["image"],
        first_column["id"],
        columns[source.text_role],
        first_column.get("split"),
        first_column.get("group"),
        first_column.get("question"),
        _order_choice_columns(columns.get("choice", [])),
        [
            name
            for name in (*unused, *columns.get("group", ()))
            if is_categorical_column(name, entries)
        ],
    )
    parsed = [
        (row, cells)
        for entry_location, cells in entries
        if (row := parser.parse_row(cells, entry_location))
    ]
    rows = [row for row, _ in parsed]
    if columns["image"] and not has_external_captions:
        cases = {
            column: [parse_scalar(cells.get(column), row.location) for row, cells in parsed]
            for column in case_columns
        }
        rows, columns["case"] = merge_case_rows(rows, cases, source)
        if not (columns["id"] or columns["case"] or source.has_questions):
            rows, columns["id"] = assign_image_ids(
                rows, [*unused, *columns.get("group", ())], source
            )
        unused = [name for name in unused if name not in (*columns["case"], *columns["id"])]
    for role, role_columns in (columns | {NOT_USED: unused}).items():
        recorded = source.columns.setdefault(role, [])
        recorded += [name.strip() for name in role_columns if name.strip() not in recorded]
    return rows


def _order_choice_columns(names: list[str]) -> list[str | None]:
    """Put each lettered column at its letter's index, since answers refer to choices by letter."""
    letters = {re.sub("^(choice|option)", "", roles.get_name_stem(name)): name for name in names}
    if len(letters) < max(2, len(names)) or not letters.keys() <= set("abcdefghij"):
        return list(names)
    return [letters.get(letter) for letter in "abcdefghij"]


@dataclass(frozen=True)
class _RowParser:
    images: list[str]
    id: str | None
    captions: list[str]
    split: str | None
    group: str | None
    question: str | None
    choices: list[str | None]
    categorical_columns: list[str]

    def parse_row(self, cells: Mapping[Any, Any], location: str) -> Row | None:
        """Parse the cells of one entry. Return None if the entry is empty."""
        images = parse_file_names([cells.get(name) for name in self.images], location)
        row_id, group = (
            parse_scalar(cells.get(self.id), location),
            parse_scalar(cells.get(self.group), location),
        )
        captions = parse_captions([cells.get(name) for name in self.captions], location)
        question = (
            " ".join(parse_captions(cells.get(self.question), location)) if self.question else ""
        )
        if not (self.images or self.id):  # paired by position, so an empty text keeps its row
            return (
                Row(location, None, None, captions)
                if any(map(format_cell, cells.values()))
                else None
            )
        if not images and (self.images or row_id is None):
            if question or any(map(is_caption, captions)):
                noun = "question" if self.question else "caption"
                raise CapcliError(
                    f"{location}: a {noun} has no image. Name the image on every row."
                )
            return None
        return Row(
            location,
            images[0] if images else None,
            normalize_id(row_id) if isinstance(row_id, str) and images else row_id,
            captions,
            parse_split(cells.get(self.split), location),
            None if group is None else normalize_id(group).casefold(),
            question,
            self._parse_choices(cells, location) if self.choices else (),
            tuple(images[1:]),
            self._parse_fields(cells) if self.categorical_columns else (),
            cells,
        )

    def _parse_fields(self, cells: Mapping[Any, Any]) -> Fields:
        values = ((name.strip(), format_cell(cells.get(name))) for name in self.categorical_columns)
        return tuple(pair for pair in values if pair[1])

    def _parse_choices(self, cells: Mapping[Any, Any], location: str) -> tuple[str, ...]:
        """Parse the choices, keeping blank ones so that the others keep their letters."""
        values = [cells.get(name) for name in self.choices]
        if len(values) == 1:
            parsed = deserialize_cell(values[0], location)
            if isinstance(parsed, str):
                parsed = re.split("[|;]" if re.search("[|;]", parsed) else r",(?!\d{3}\b)", parsed)
            values = parsed if isinstance(parsed, list) else [parsed]
        choices = tuple(" ".join(parse_captions(value, location)) for value in values)
        return choices if any(choices) else ()
