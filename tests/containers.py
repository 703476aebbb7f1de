"""Builders of workbook, Parquet and tar files, using third-party writers."""

import io
import tarfile
import zipfile

import openpyxl
import pyarrow
from odf import opendocument, table, text
from pyarrow import parquet


def build_workbook(suffix, sheets, merged=()):
    """Return an xlsx or ods file. `merged` lists 0-based (row, column, row count) ranges.

    The merged ranges apply to the last sheet.
    """
    buffer = io.BytesIO()
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        for row, column, row_count in merged:
            sheet.merge_cells(None, row + 1, column + 1, row + row_count, column + 1)
        book.save(buffer)
        return buffer.getvalue()
    book, spans = opendocument.OpenDocumentSpreadsheet(), {(r, c): n for r, c, n in merged}
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        for r, row in enumerate(rows):
            sheet.addElement(row_element := table.TableRow())
            for c, value in enumerate(row or [None]):
                value_attributes = (
                    {"valuetype": "string"}
                    if isinstance(value, str)
                    else {"valuetype": "float", "value": value}
                )
                span = {"numberrowsspanned": spans[r, c]} if (r, c) in spans else {}
                cell = (
                    table.CoveredTableCell()
                    if value is None
                    else table.TableCell(**value_attributes, **span)
                )
                cell.addElement(text.P(text=str(value or "")))
                row_element.addElement(cell)
    book.write(buffer)
    return buffer.getvalue()


def build_parquet_file(rows, **options):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, **options)
    return buffer.getvalue()


def build_tar_file(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def replace_member(archive_bytes, name, transform):
    """Return a copy of a zip archive in which `transform` has rewritten the member `name`."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(archive_bytes)) as source,
        zipfile.ZipFile(buffer, "w") as target,
    ):
        for member in source.namelist():
            content = source.read(member)
            target.writestr(member, transform(content) if member == name else content)
    return buffer.getvalue()
