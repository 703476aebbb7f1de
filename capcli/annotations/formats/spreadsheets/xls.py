"""Excel 97-2003 workbooks (.xls)."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xlrd
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from capcli.annotations.formats.spreadsheets.number_formats import (
    GENERAL,
    format_general,
    resolve_number_format,
)
from capcli.annotations.formats.spreadsheets.sheet import ERROR_VALUE, UNKNOWN_FORMAT, Sheet

_STDERR_DESCRIPTOR = 2
_UNDECODABLE_TEXT = "a character in {cells} could not be decoded. Save the workbook as .xlsx."


def read_xls_sheets(path: Path, include_hidden: bool) -> Iterator[Sheet]:
    """Yield the worksheets in workbook order.

    Only xlrd exposes number formats. It rejects some files that Excel opens, such as those whose
    string table has a wrong count, and calamine reads the values of those.
    """
    content = path.read_bytes()
    try:
        book = xlrd.open_workbook(
            file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except Exception:  # xlrd raises many exception types for malformed files
        with _convert_rust_panics():
            sheets = list(_read_unformatted_sheets(content, path, include_hidden))
        return iter(sheets)
    return _read_formatted_sheets(book, path, include_hidden)


def _read_formatted_sheets(book: xlrd.Book, path: Path, include_hidden: bool) -> Iterator[Sheet]:
    custom_codes = {
        format_id: entry.format_str
        for format_id, entry in book.format_map.items()
        if entry.format_str not in (None, xlrd.formatting.std_format_strings.get(format_id))
    }
    formats = {
        index: resolve_number_format(style.format_key, custom_codes, bool(book.datemode))
        for index, style in enumerate(book.xf_list)
    }
    for worksheet in book.sheets():
        if worksheet.visibility and not include_hidden:
            continue
        sheet = Sheet(path, worksheet.name)
        for row in range(worksheet.nrows):
            cells = zip(worksheet.row_types(row), worksheet.row_values(row), strict=True)
            for column, (cell_type, value) in enumerate(cells):
                number_format = formats.get(worksheet.cell_xf_index(row, column), GENERAL)
                if cell_type == xlrd.XL_CELL_TEXT:
                    sheet.set_text(row, column, number_format.format_text(value))
                elif cell_type in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    sheet.set_number(row, column, float(value), number_format)
                elif cell_type == xlrd.XL_CELL_BOOLEAN:
                    sheet.set_text(row, column, "TRUE" if value else "FALSE")
                elif cell_type == xlrd.XL_CELL_ERROR:
                    sheet.flag_cell(row, column, ERROR_VALUE)
        for first_row, stop_row, column, _ in worksheet.merged_cells:
            sheet.add_merge(first_row, stop_row - 1, column)
        yield sheet


def _read_unformatted_sheets(content: bytes, path: Path, include_hidden: bool) -> Iterator[Sheet]:
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        for metadata in book.sheets_metadata:
            is_selected = include_hidden or metadata.visible == SheetVisibleEnum.Visible
            if not is_selected or metadata.typ != SheetTypeEnum.WorkSheet:
                continue
            worksheet = book.get_sheet_by_name(metadata.name, load_merged_cells=True)
            sheet = Sheet(path, metadata.name)
            for row, values in enumerate(worksheet.to_python(skip_empty_area=False)):
                for column, value in enumerate(values):
                    text = format_general(value) if isinstance(value, float) else str(value)
                    sheet.set_text(row, column, text.upper() if isinstance(value, bool) else text)
                    if not isinstance(value, str | bool):
                        sheet.flag_cell(row, column, UNKNOWN_FORMAT)
                    elif "\N{REPLACEMENT CHARACTER}" in text:
                        sheet.flag_cell(row, column, _UNDECODABLE_TEXT)
            for (first_row, column), (last_row, _) in worksheet.merged_cell_ranges:
                sheet.add_merge(first_row, last_row, column)
            yield sheet


@contextmanager
def _convert_rust_panics() -> Iterator[None]:
    """Raise a Rust panic as `ValueError`, and discard the backtrace that Rust writes to stderr."""
    original_stderr = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # PyO3 does not export the class
            raise
        raise ValueError(f"its records are malformed ({error})") from error
    finally:
        os.dup2(original_stderr, _STDERR_DESCRIPTOR)
        os.close(original_stderr)
