"""Excel and OpenDocument workbooks, as the text that their cells display."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from capcli.annotations.formats.spreadsheets.ods import read_ods_sheets
from capcli.annotations.formats.spreadsheets.package import Package
from capcli.annotations.formats.spreadsheets.sheet import Sheet, check_cell_count
from capcli.annotations.formats.spreadsheets.xls import read_xls_sheets
from capcli.annotations.formats.spreadsheets.xlsb import read_xlsb_sheets
from capcli.annotations.formats.spreadsheets.xlsx import read_xlsx_sheets
from capcli.annotations.source import Source, build_size_limit_error
from capcli.errors import CapcliError, summarize_error
from capcli.limits import MAX_ANNOTATION_BYTES, MAX_UNPACKED_BYTES

_ZIP_MAGIC = b"PK"


def read_workbook_sheets(path: Path, source: Source) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield each sheet's name and ragged rows. Hidden sheets need `source.sheet`."""
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise build_size_limit_error(path, f"is larger than {MAX_ANNOTATION_BYTES // 2**20} MiB")
    cell_count = 0
    try:
        for sheet in _read_sheets(path, include_hidden=bool(source.sheet)):
            rows = sheet.build_rows()
            check_cell_count(path, cell_count := cell_count + max(sheet.cell_count, len(rows)))
            for note in sheet.format_notes():
                source.reporter.note(note)
            yield sheet.name, rows
    except CapcliError, MemoryError:
        raise
    except Exception as error:  # a malformed file fails in any of the zip, XML or record parsers
        raise CapcliError(
            f"{path} cannot be read as a workbook: {summarize_error(error)} "
            "Save it again as .xlsx, with no password."
        ) from error


def _read_sheets(path: Path, include_hidden: bool) -> Iterator[Sheet]:
    """Detect the format from the first bytes, because an .xls file can embed a zip archive."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    if not is_zip:
        yield from read_xls_sheets(path, include_hidden)
        return
    with ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise build_size_limit_error(
                path, f"unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB"
            )
        if "content.xml" in archive.namelist():
            yield from read_ods_sheets(archive, path, include_hidden)
        elif not (package := Package(archive)).is_workbook:
            raise CapcliError(
                f"{path} is a zip file with no worksheet. "
                "Unpack it, and give the table or the directory."
            )
        elif package.workbook_part_name.endswith(".bin"):
            yield from read_xlsb_sheets(package, path, include_hidden)
        else:
            yield from read_xlsx_sheets(package, path, include_hidden)
