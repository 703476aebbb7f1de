"""Writers of one-sheet workbooks. A cell is a value, or a `(value, number_format)` pair."""

import io
import struct
import zipfile

import openpyxl
import xlwt

_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def write_xlsx(cells):
    book = openpyxl.Workbook()
    for row, column, value, number_format in _iterate_cells(cells):
        book.active.cell(row + 1, column + 1, value).number_format = number_format
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def write_xls(cells):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet")
    for row, column, value, number_format in _iterate_cells(cells):
        sheet.write(row, column, value, xlwt.easyxf(num_format_str=number_format))
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def write_xlsb(cells):
    """No library writes number formats to .xlsb, so the records follow [MS-XLSB] section 2.4."""
    formats = styles = sheet = b""
    for index, (row, column, value, number_format) in enumerate(_iterate_cells(cells)):
        format_id = struct.pack("<H", 164 + index)
        formats += _pack_record(44, format_id + _pack_string(number_format))
        styles += _pack_record(47, bytes(2) + format_id + bytes(12))
        header = struct.pack("<II", column, index)
        sheet += _pack_record(0, struct.pack("<I", row) + bytes(13))
        if isinstance(value, str):
            sheet += _pack_record(6, header + _pack_string(value))
        else:
            sheet += _pack_record(5, header + struct.pack("<d", value))
    sheet_record = _pack_record(156, bytes(8) + _pack_string("rId1") + _pack_string("Sheet"))
    parts = {
        "_rels/.rels": _format_relationship("officeDocument", "xl/workbook.bin"),
        "xl/_rels/workbook.bin.rels": _format_relationship("worksheet", "worksheets/sheet1.bin"),
        "xl/workbook.bin": sheet_record,
        "xl/styles.bin": formats + _pack_record(617, bytes(4)) + styles,
        "xl/worksheets/sheet1.bin": sheet,
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _iterate_cells(cells):
    """Yield (row, column, value, format) from a list of rows or a (row, column) mapping."""
    if not isinstance(cells, dict):
        cells = {(r, c): cell for r, row in enumerate(cells) for c, cell in enumerate(row)}
    for position, cell in cells.items():
        yield *position, *(cell if isinstance(cell, tuple) else (cell, "General"))


def _pack_record(record_type, data):
    def pack_varint(value):
        return bytes([value] if value < 128 else [value % 128 + 128, value // 128])

    return pack_varint(record_type) + pack_varint(len(data)) + data


def _pack_string(text):
    return struct.pack("<I", len(text)) + text.encode("utf-16-le")


def _format_relationship(relationship_type, target):
    attributes = f'Id="rId1" Type="{_RELATIONSHIPS}/{relationship_type}" Target="{target}"'
    return f"<Relationships><Relationship {attributes}/></Relationships>"
