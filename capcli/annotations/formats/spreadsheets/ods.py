"""OpenDocument spreadsheets (.ods), which store each cell's displayed text."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from capcli.annotations.formats.spreadsheets.number_formats import format_general
from capcli.annotations.formats.spreadsheets.sheet import (
    ERROR_VALUE,
    UNCALCULATED_FORMULA,
    UNKNOWN_FORMAT,
    Sheet,
)

_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "style", "table", "text")
)
_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_VALUE_ATTRIBUTES = [f"{_OFFICE}{prefix}value" for prefix in ("", "date-", "time-", "boolean-")]
_WHITESPACE = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_MAX_SPACE_COUNT = 256
# What General displays for a number that is too wide for its column.
_ABBREVIATED_NUMBER = re.compile(r"#+|-?\d[.,]\d{3,}E\+\d+")


def read_ods_sheets(archive: ZipFile, path: Path, include_hidden: bool) -> Iterator[Sheet]:
    """Yield the sheets of `archive` in document order."""
    hidden_styles: set[str | None] = set()
    sheet, row = Sheet(path, ""), 0
    row_tag, table_tag, style_tag = f"{_TABLE}table-row", f"{_TABLE}table", f"{_STYLE}style"
    with archive.open("content.xml") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == row_tag:
                rows = range(row, row + _get_count(element, f"{_TABLE}number-rows-repeated"))
                _read_row(element, sheet, rows)
                row = rows.stop
                element.clear()
            elif element.tag == table_tag:
                sheet.name = element.get(f"{_TABLE}name", "")  # the cache of a DDE link has none
                is_hidden = element.get(f"{_TABLE}style-name") in hidden_styles
                if sheet.name and (include_hidden or not is_hidden):
                    yield sheet
                sheet, row = Sheet(path, ""), 0
                element.clear()
            elif element.tag == style_tag and any(
                properties.get(f"{_TABLE}display") == "false" for properties in element
            ):
                hidden_styles.add(element.get(f"{_STYLE}name"))


def _read_row(element: Element, sheet: Sheet, rows: range) -> None:
    """Read a row element that repeats over `rows`. A cell element may repeat over columns."""
    column = 0
    for cell in element:
        columns = range(column, column + _get_count(cell, f"{_TABLE}number-columns-repeated"))
        column = columns.stop
        if cell.tag != f"{_TABLE}table-cell":  # a covered cell is not displayed
            continue
        text, note_template = _read_cell(cell)
        if note_template:
            sheet.flag_cell(rows.start, columns.start, note_template)
        if text.strip():
            sheet.fill_range(rows, columns, text)
            last_row = rows.start + _get_count(cell, f"{_TABLE}number-rows-spanned") - 1
            sheet.add_merge(rows.start, last_row, columns.start)


def _read_cell(cell: Element) -> tuple[str, str | None]:
    """Return the cell's text, and a note template if that is not the displayed text."""
    paragraphs = cell.findall(f"{_TEXT}p")
    text = "\n".join(map(_read_paragraph, paragraphs))
    value_type = cell.get(f"{_OFFICE}value-type")
    if cell.get(_CALC_TYPE) == "error" or value_type == "error":
        return "", ERROR_VALUE
    if value_type == "string":
        return text or cell.get(f"{_OFFICE}string-value", ""), None
    if paragraphs and not (value_type == "float" and _ABBREVIATED_NUMBER.fullmatch(text)):
        return text, None
    if value := next(filter(None, map(cell.get, _VALUE_ATTRIBUTES)), None):
        is_styled = not paragraphs and cell.get(f"{_TABLE}style-name")
        text = format_general(float(value)) if value_type == "float" else value
        return text, UNKNOWN_FORMAT if is_styled or value_type != "float" else None
    return text, UNCALCULATED_FORMULA if cell.get(f"{_TABLE}formula") else None


def _read_paragraph(element: Element) -> str:
    """Join the text of `element`, without its comments, drawings and phonetic guides."""
    parts = [element.text or ""]
    for child in element:
        if child.tag in _WHITESPACE:
            count = min(_get_count(child, f"{_TEXT}c"), _MAX_SPACE_COUNT)
            parts.append(_WHITESPACE[child.tag] * count)
        elif child.tag.startswith(_TEXT) and child.tag != f"{_TEXT}ruby-text":
            parts.append(_read_paragraph(child))
        parts.append(child.tail or "")
    return "".join(parts)


def _get_count(element: Element, attribute: str) -> int:
    return max(1, int(element.get(attribute) or 1))
