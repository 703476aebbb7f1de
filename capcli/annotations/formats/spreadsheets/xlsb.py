"""Excel binary workbooks (.xlsb). Record types and layouts are those of [MS-XLSB]."""

from collections.abc import Iterator
from pathlib import Path
from struct import unpack_from
from typing import IO

from xlrd.sheet import unpack_RK

from capcli.annotations.formats.spreadsheets.number_formats import (
    GENERAL,
    NumberFormat,
    resolve_number_format,
)
from capcli.annotations.formats.spreadsheets.package import Package
from capcli.annotations.formats.spreadsheets.sheet import ERROR_VALUE, Sheet, check_cell_count

_ROW_HEADER, _SHARED_STRING, _FORMAT, _CELL_STYLE = 0, 19, 44, 47
_WORKBOOK_PROPERTIES, _SHEET, _MERGED_RANGE, _BEGIN_CELL_STYLES = 153, 156, 176, 617
_BLANK, _RK, _ERROR, _BOOLEAN, _REAL, _STRING, _STRING_INDEX = range(1, 8)
_RICH_STRING = 62
# A short record omits the column, and follows the previous cell.
_SHORT_CELL_TYPES = {cell_type + 11: cell_type for cell_type in range(1, 8)}
# A formula record starts with its cached result.
_FORMULA_CELL_TYPES = {8: _STRING, 9: _REAL, 10: _BOOLEAN, 11: _ERROR}
_CELL_TYPES = {t: t for t in (*range(1, 8), _RICH_STRING)} | _SHORT_CELL_TYPES | _FORMULA_CELL_TYPES


def read_xlsb_sheets(package: Package, path: Path, include_hidden: bool) -> Iterator[Sheet]:
    """Yield the worksheets of `package` in workbook order."""
    date1904, sheet_parts = False, []
    with package.open_part(package.workbook_part_name) as file:
        for record_type, data in _read_records(file):
            if record_type == _WORKBOOK_PROPERTIES:
                date1904 = bool(data[0] & 1)
            elif record_type == _SHEET and (include_hidden or not data[0]):
                relationship_id = _read_string(data, 8)
                name = _read_string(data, 12 + 2 * len(relationship_id))
                sheet_parts.append((name, package.relationships[relationship_id]))
    formats: dict[int, NumberFormat] = {}
    for file in package.open_parts("styles"):
        formats = _read_formats(file, date1904)
    shared_strings = []
    for file in package.open_parts("sharedStrings"):
        for record_type, data in _read_records(file):
            if record_type == _SHARED_STRING:
                shared_strings.append(_read_string(data, 1))
                check_cell_count(path, len(shared_strings))
    for name, relationship in sheet_parts:
        if relationship.type == "worksheet":
            sheet = Sheet(path, name)
            with package.open_part(relationship.part_name) as file:
                _read_cells(file, sheet, formats, shared_strings)
            yield sheet


def _read_formats(file: IO[bytes], date1904: bool) -> dict[int, NumberFormat]:
    """Return the number format of each cell style, by style index."""
    custom_codes, format_ids = {}, []
    for record_type, data in _read_records(file):
        if record_type == _FORMAT:
            custom_codes[unpack_from("<H", data)[0]] = _read_string(data, 2)
        elif record_type == _CELL_STYLE:
            format_ids.append(unpack_from("<H", data, 2)[0])
        elif record_type == _BEGIN_CELL_STYLES:  # the earlier ones belong to named styles
            format_ids.clear()
    return {
        index: resolve_number_format(format_id, custom_codes, date1904)
        for index, format_id in enumerate(format_ids)
    }


def _read_cells(
    file: IO[bytes], sheet: Sheet, formats: dict[int, NumberFormat], shared_strings: list[str]
) -> None:
    row, column = 0, -1
    for record_type, data in _read_records(file):
        if record_type == _ROW_HEADER:
            row, column = unpack_from("<I", data)[0], -1
        elif record_type == _MERGED_RANGE:
            sheet.add_merge(*unpack_from("<3I", data))
        elif cell_type := _CELL_TYPES.get(record_type):
            if record_type in _SHORT_CELL_TYPES:
                column += 1
            else:
                column, data = unpack_from("<I", data)[0], data[4:]
            number_format = formats.get(int.from_bytes(data[:3], "little"), GENERAL)
            if cell_type == _RK:
                sheet.set_number(row, column, unpack_RK(data[4:8]), number_format)
            elif cell_type == _REAL:
                sheet.set_number(row, column, unpack_from("<d", data, 4)[0], number_format)
            elif cell_type == _ERROR:
                sheet.flag_cell(row, column, ERROR_VALUE)
            elif cell_type == _BOOLEAN:
                sheet.set_text(row, column, "TRUE" if data[4] else "FALSE")
            elif cell_type == _STRING_INDEX:
                text = shared_strings[unpack_from("<I", data, 4)[0]]
                sheet.set_text(row, column, number_format.format_text(text))
            elif cell_type != _BLANK:
                text = _read_string(data, 5 if cell_type == _RICH_STRING else 4)
                sheet.set_text(row, column, number_format.format_text(text))


def _read_records(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each record's type and data."""
    content, offset = file.read(), 0
    while offset < len(content):
        record_type, offset = _read_varint(content, offset)
        size, offset = _read_varint(content, offset)
        if offset + size > len(content):
            raise ValueError(f"a record of type {record_type} is truncated")
        yield record_type, content[offset : offset + size]
        offset += size


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Return an integer of up to four 7-bit groups, and the offset after it."""
    value = 0
    for shift in (0, 7, 14, 21):
        byte = content[offset]
        value, offset = value | (byte & 0x7F) << shift, offset + 1
        if byte < 0x80:
            break
    return value, offset


def _read_string(data: bytes, offset: int) -> str:
    (length,) = unpack_from("<I", data, offset)
    return unpack_from(f"{2 * length}s", data, offset + 4)[0].decode("utf-16-le", "replace")
