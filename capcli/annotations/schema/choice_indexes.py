"""Answers that are stored as an index into their question's list of choices."""

import re
from typing import TYPE_CHECKING, Any

from capcli.annotations.schema import roles
from capcli.annotations.schema.cell_parsing import deserialize_cell, format_cell
from capcli.annotations.source import Source
from capcli.errors import CapcliError

if TYPE_CHECKING:
    from capcli.annotations.schema.entries import Entries

_INDEX_COLUMN = re.compile(r"(correct(choice|option)?|(correct)?answer)(idx|index)")
_HIDDEN_ANSWER = -1  # as in the test splits of Hugging Face datasets


def resolve_choice_indexes(entries: Entries, names: list[str], source: Source) -> Entries:
    """Replace each index with its choice's text, if the whole answer column contains indexes."""
    index_columns = [name for name in names if _INDEX_COLUMN.fullmatch(roles.normalize_name(name))]
    named_columns = _find_columns(names, "answer", source)
    answer_columns = named_columns or index_columns
    choice_columns = _find_columns(names, "choice", source)
    if len(answer_columns) != 1 or not choice_columns:
        return entries
    (column,) = answer_columns
    questions: dict[int, tuple[int, list[str]]] = {}  # each index and its choices, by position
    is_typed = True  # whether the answers are numbers and the choices are strings
    for position, (location, cells) in enumerate(entries):
        choices = _get_choices(cells, choice_columns, location)
        if choices and (answer := format_cell(cells.get(column))):
            if not answer.removeprefix("-").isdecimal() or len(answer) > 3:
                return entries
            questions[position] = int(answer), list(map(format_cell, choices))
            is_typed &= not isinstance(cells[column], str) and isinstance(choices[0], str)
    answered = {
        position: question
        for position, question in questions.items()
        if question[0] != _HIDDEN_ANSWER
    }
    is_text = column not in index_columns and all(
        str(index) in choices for index, choices in answered.values()
    )
    bases = [
        base
        for base in (0, 1)
        if all(0 <= index - base < len(choices) for index, choices in answered.values())
    ]
    if not questions or not bases or (answered and is_text and not is_typed):
        return entries
    texts = {position: choices[index - bases[0]] for position, (index, choices) in answered.items()}
    if answered and is_text:
        if all(choices[index - bases[-1]] == str(index) for index, choices in answered.values()):
            return entries
        raise CapcliError(
            f"{entries[min(answered)][0]}: every {column} could be the text of a choice or its "
            "index. Store the answers as strings, with the text of each choice."
        )
    if answered:
        source.reporter.note(f"Reading {column} as an index into the choices, from {bases[0]}.")
    target = column if named_columns else "answer"
    return [
        (location, cells | {target: texts.get(position)} if position in questions else cells)
        for position, (location, cells) in enumerate(entries)
    ]


def _find_columns(names: list[str], role: str, source: Source) -> list[str]:
    if requested_name := source.get_explicit_column(role):
        return roles.match_explicit_name(names, requested_name, role)
    return roles.match_known_names(names, role, questions=True)[1]


def _get_choices(cells: dict[str, Any], columns: list[str], location: str) -> list[Any]:
    if len(columns) > 1:
        choices = [cells.get(name) for name in sorted(columns, key=_get_sort_key)]
        return choices if any(map(format_cell, choices)) else []
    choices = deserialize_cell(cells.get(columns[0]), location)
    return choices if isinstance(choices, list) else []


def _get_sort_key(column: str) -> tuple[int, str]:
    return roles.parse_column_number(column), roles.normalize_name(column)
