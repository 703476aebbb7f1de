"""Detection of an annotation file's format from its content, and dispatch to its parser.

Each container format yields entries, and `extract_rows` assigns roles to their columns.
"""

import re
from dataclasses import replace
from pathlib import Path

from capcli.annotations.formats.delimited import read_delimited
from capcli.annotations.formats.json_layouts import extract_json_rows
from capcli.annotations.formats.text_lines import parse_named_lines
from capcli.annotations.rows import Row
from capcli.annotations.schema.header_detection import select_sheet_tables
from capcli.annotations.schema.row_extraction import extract_rows
from capcli.annotations.source import Source, check_is_file, parse_json
from capcli.errors import CapcliError, UsageError
from capcli.media.archive import GZIP_MAGIC, PARQUET_MAGIC

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_rows(path: Path, source: Source) -> list[Row]:
    """Read the rows of an annotation file in any supported format.

    Raises:
        CapcliError: The file is malformed, has no rows, or has no values for `--group-by`.
        UsageError: `--sheet` is set and the file is not a workbook.
    """
    check_is_file(path)
    with path.open("rb") as file:
        head = file.read(262)
    try:
        if head.startswith(_WORKBOOK_MAGIC):
            rows = _read_workbook_rows(path, source)
        elif source.sheet:
            raise UsageError(f"--sheet needs a workbook, but {path} is not one.")
        elif head.startswith(PARQUET_MAGIC):
            from capcli.annotations.formats.parquet import read_parquet_entries

            rows = extract_rows(read_parquet_entries(path, source), source, str(path))
        elif head.startswith(GZIP_MAGIC) or head[257:] == b"ustar":
            from capcli.annotations.formats.webdataset import read_webdataset_entries

            rows = extract_rows(read_webdataset_entries(path, source), source, str(path))
        else:
            rows = _parse_text_rows(source.read_text(path), path, source)
    except RecursionError as error:
        raise CapcliError(f"{path} is nested too deeply to be an annotation file.") from error
    if not rows:
        raise CapcliError(f"{path} names no images.")
    if source.get_explicit_column("group") and not any(row.group for row in rows):
        raise CapcliError(f"{path} has no values for --group-by {source.group_by!r}.")
    return rows


def _read_workbook_rows(path: Path, source: Source) -> list[Row]:
    from capcli.annotations.formats.workbook import read_workbook_sheets

    sheets = read_workbook_sheets(path, source)
    return [
        replace(row, split=split) if split and not row.split else row
        for split, entries in select_sheet_tables(sheets, path, source)
        for row in extract_rows(entries, source, str(path))
    ]


def _parse_text_rows(text: str, path: Path, source: Source) -> list[Row]:
    if _JSON_START.match(text) or path.suffix.lower() in (".json", ".jsonl"):
        return extract_json_rows(parse_json(text, path), path, source)
    rows = None if source.has_questions else parse_named_lines(text, path, source)
    return rows or read_delimited(text, path, source)
