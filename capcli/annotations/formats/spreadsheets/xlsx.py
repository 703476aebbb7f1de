"""Office Open XML workbooks (.xlsx and .xlsm), streamed row by row."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from capcli.annotations.formats.spreadsheets.number_formats import (
    GENERAL,
    NumberFormat,
    resolve_number_format,
)
from capcli.annotations.formats.spreadsheets.package import Package
from capcli.annotations.formats.spreadsheets.sheet import (
    ERROR_VALUE,
    UNCALCULATED_FORMULA,
    Sheet,
    check_cell_count,
)

_ESCAPED_CHARACTER = re.compile("_x([0-9A-Fa-f]{4})_")
_DIGITS = "0123456789"
_CHUNK_BYTES = 2**14


def read_xlsx_sheets(package: Package, path: Path, include_hidden: bool) -> Iterator[Sheet]:
    """Yield the worksheets of `package` in workbook order."""
    with package.open_part(package.workbook_part_name) as file:
        workbook = ElementTree.parse(file).getroot()
    namespace = workbook.tag.removesuffix("workbook")  # strict files have another one
    date1904 = any(
        properties.get("date1904") in ("1", "true")
        for properties in workbook.iterfind(f"{namespace}workbookPr")
    )
    reader = _WorksheetReader(namespace)
    for file in package.open_parts("styles"):
        reader.load_styles(file, date1904)
    for file in package.open_parts("sharedStrings"):
        reader.load_shared_strings(file, path)
    for element in workbook.iterfind("{*}sheets/{*}sheet"):
        ids = [value for name, value in element.items() if name.endswith("}id")]
        relationship = package.relationships.get("".join(ids[:1]))
        is_selected = include_hidden or element.get("state", "visible") == "visible"
        if is_selected and (relationship is None or relationship.type == "worksheet"):
            sheet = Sheet(path, _unescape_text(element.get("name", "")))
            if relationship is None:
                raise ValueError(f"the sheet {sheet.name!r} has no part")
            with package.open_part(relationship.part_name) as file:
                reader.read_cells(file, sheet)
            yield sheet


class _StreamedDocument:
    """Parses XML in chunks, without the event per element that makes `iterparse` slow."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, builder = file, ElementTree.TreeBuilder()
        self.node = builder.start("document", {})  # the parent of the root element
        self._parser = ElementTree.XMLParser(target=builder)

    def iterate_children(self, parent_path: str) -> Iterator[list[Element]]:
        """Yield batches of the complete children of one element, and remove them from the tree."""
        while chunk := self._file.read(_CHUNK_BYTES):
            self._parser.feed(chunk)
            if (parent := self.node.find(parent_path)) is not None:
                yield parent[:-1]  # the last child may be incomplete
                del parent[:-1]
        self._parser.close()
        yield from (parent[:] for parent in self.node.iterfind(parent_path))


class _WorksheetReader:
    """Holds the styles and strings that all sheets share."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._value_tag, self._text_tag = f"{namespace}v", f"{namespace}t"
        self._formats: dict[str, NumberFormat] = {}  # by cell style index
        self._shared_strings: list[str] = []

    def load_styles(self, file: IO[bytes], date1904: bool) -> None:
        styles = ElementTree.parse(file).getroot()
        custom_codes = {
            int(element.get("numFmtId", 0)): element.get("formatCode", "")
            for element in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        self._formats = {
            str(index): resolve_number_format(int(xf.get("numFmtId") or 0), custom_codes, date1904)
            for index, xf in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    def load_shared_strings(self, file: IO[bytes], path: Path) -> None:
        item_tag = f"{self._namespace}si"
        for items in _StreamedDocument(file).iterate_children("*"):
            self._shared_strings += (self._read_rich_text(i) for i in items if i.tag == item_tag)
            check_cell_count(path, len(self._shared_strings))

    def read_cells(self, file: IO[bytes], sheet: Sheet) -> None:
        """Read cells into `sheet`. A row or cell with no `r` attribute follows the previous one."""
        document, cell_tag, row = _StreamedDocument(file), f"{self._namespace}c", -1
        for element in chain.from_iterable(document.iterate_children("*/{*}sheetData")):
            if not element.tag.startswith(self._namespace):
                raise ValueError(f"the sheet {sheet.name!r} has an unknown XML namespace")
            row, column = int(element.get("r") or row + 2) - 1, -1
            for cell in element.findall(cell_tag):
                if reference := cell.get("r"):
                    row, column = _parse_reference(reference)
                else:
                    column += 1
                if len(cell):
                    self._read_cell(cell, sheet, row, column)
        for element in document.node.iterfind("*/{*}mergeCells/{*}mergeCell"):
            first, _, last = element.get("ref", "").partition(":")
            first_row, column = _parse_reference(first)
            sheet.add_merge(first_row, _parse_reference(last or first)[0], column)

    def _read_cell(self, cell: Element, sheet: Sheet, row: int, column: int) -> None:
        cell_type, value = cell.get("t"), cell.findtext(self._value_tag, "")
        number_format = self._formats.get(cell.get("s", "0"), GENERAL)
        if cell_type == "s" and value.strip():
            text = self._shared_strings[int(value)]
            sheet.set_text(row, column, number_format.format_text(text))
        elif (inline_string := cell.find(f"{self._namespace}is")) is not None:
            text = self._read_rich_text(inline_string)
            sheet.set_text(row, column, number_format.format_text(text))
        elif cell_type in ("str", "inlineStr"):
            sheet.set_text(row, column, number_format.format_text(_unescape_text(value)))
        elif not (value := value.strip()):
            if cell.find(f"{self._namespace}f") is not None:
                sheet.flag_cell(row, column, UNCALCULATED_FORMULA)
        elif cell_type == "e":
            sheet.flag_cell(row, column, ERROR_VALUE)
        elif cell_type == "b":
            sheet.set_text(
                row, column, "FALSE" if value.lower().strip("0") in ("", "false") else "TRUE"
            )
        elif cell_type == "d" and not number_format.is_date:
            sheet.set_text(row, column, value)
        else:
            try:
                number = _parse_iso_date(value, number_format) if cell_type == "d" else float(value)
            except ValueError:  # some writers omit the type of a text cell
                sheet.set_text(row, column, value)
            else:
                sheet.set_number(row, column, number, number_format)

    def _read_rich_text(self, item: Element) -> str:
        """Join the runs of a string. Its phonetic guide (`rPh`) is not part of the text."""
        text = item.findtext(self._text_tag, "")
        if len(item) > 1 or not text:
            runs = item.findall(f"{self._namespace}r")
            text += "".join(run.findtext(self._text_tag, "") for run in runs)
        return _unescape_text(text)


def _unescape_text(text: str) -> str:
    if "_x" not in text:
        return text
    text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _parse_iso_date(text: str, number_format: NumberFormat) -> float:
    """Convert an ISO 8601 date or time to a serial number."""
    epoch = datetime(1904, 1, 1) if number_format.date1904 else datetime(1899, 12, 30)
    timestamp = datetime.fromisoformat(f"{epoch:%Y-%m-%d}T{text}" if ":" in text[:3] else text)
    return (timestamp.replace(tzinfo=None) - epoch) / timedelta(days=1)


def _parse_reference(reference: str) -> tuple[int, int]:
    """Convert a reference such as `B7` to a row index and a column index."""
    letters = reference.rstrip(_DIGITS)
    row = int(reference[len(letters) :]) - 1
    if row < 0:
        raise ValueError(f"invalid cell reference {reference!r}")
    return row, _parse_column(letters)


@lru_cache(maxsize=2**14)
def _parse_column(letters: str) -> int:
    if not (match := re.fullmatch(r"\$?([A-Z]{1,7})\$?", letters.upper())):
        raise ValueError(f"invalid column {letters[:20]!r}")
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(match[1][::-1])) - 1
