"""Predictions and references that are passed to `score` as Python objects."""

from collections.abc import Mapping, Sequence

import numpy as np

from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import parse_captions
from capcli.annotations.schema.row_extraction import extract_rows
from capcli.annotations.source import Source
from capcli.errors import UsageError


def convert_to_rows(texts: object, source: Source) -> list[Row]:
    """Convert a mapping from ids to texts, a sequence of texts, or a sequence of table rows.

    The rows of a sequence of texts have no id. Raises UsageError for any other type.
    """
    if isinstance(texts, Mapping):
        source.reject_column_options("a mapping")
        return [
            Row(f"id {key!r}", None, key, parse_captions(value, f"id {key!r}"))
            for key, value in texts.items()
        ]
    if isinstance(texts, np.ndarray):
        texts = texts.tolist()
    if not isinstance(texts, Sequence):
        raise UsageError(
            f"The {source.text_role}s must be a path, a dict or a list, not {type(texts).__name__}."
        )
    entries = [(f"index {index}", value) for index, value in enumerate(texts)]
    if entries and all(isinstance(value, dict) for value in texts):
        return extract_rows(entries, source, f"The list of {source.text_role}s")
    source.reject_column_options("a list of texts")
    return [
        Row(location, None, None, _read_element(value, location)) for location, value in entries
    ]


def _read_element(value: object, location: str) -> tuple[str, ...]:
    for text in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(text, str | None):
            raise UsageError(
                f"{location}: expected a str or a list of str, not {type(text).__name__}."
            )
    return parse_captions(value, location)
