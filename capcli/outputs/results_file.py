"""Writing of results files: COCO JSON, JSON Lines, CSV, Excel or Parquet."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from capcli.config.task import CAPTIONS, Task
from capcli.dataset.records import ImageId
from capcli.errors import UsageError
from capcli.outputs.formula_escaping import escape_formula, escape_id
from capcli.outputs.journal import create_unfinished_job_error, read_journal
from capcli.outputs.overwrite_guard import Outputs

_COCO_FILE = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_)?(0{6}\d{6})\.jpg")
_MAX_ROWS_PER_SHEET = 2**20 - 1

Cell = ImageId | float | None
Rows = Sequence[Sequence[Cell]]


def check_results_path(outputs: Outputs, path: Path) -> None:
    """Raise unless results may be written to `path`. Call it before the work, to fail early."""
    check_results_format(path)
    outputs.check_path(path)
    if not outputs.overwrite and (entries := read_journal(path).list_unsaved_entries()):
        raise create_unfinished_job_error(path, entries)


def check_results_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UsageError(
            f"--output {path} must be a file with one of the suffixes {', '.join(_WRITERS)}."
        )


def map_coco_ids(file_ids: Sequence[ImageId], path: Path) -> dict[ImageId, ImageId]:
    """Map COCO's file names to the integer ids that its evaluation server requires.

    The result is empty unless `path` is a `.json` file and each file has a distinct COCO name.
    """
    matches = {file_id: _COCO_FILE.fullmatch(str(file_id)) for file_id in file_ids}
    coco_ids: dict[ImageId, ImageId] = {
        file_id: int(match[1]) for file_id, match in matches.items() if match
    }
    is_coco = path.suffix.lower() == ".json" and len(set(coco_ids.values())) == len(file_ids)
    return coco_ids if is_coco else {}


def write_results(
    outputs: Outputs,
    path: Path,
    captions: Iterable[Sequence[Cell]],
    task: Task = CAPTIONS,
    extra_fields: Sequence[str] = (),
) -> None:
    """Write one row per item of `captions`, in the format that the suffix of `path` selects.

    A row has an id, a text and one cell per `extra_fields` name. JSON formats omit the extra cells.
    """
    is_json = path.suffix.lower().startswith(".json")
    fields = [*task.result_fields, *([] if is_json else extra_fields)]
    rows = [list(map(_escape_surrogates, row[: len(fields)])) for row in captions]
    outputs.write(path, _WRITERS[path.suffix.lower()](fields, rows))


def build_example_columns(
    scores: Mapping[str, Iterable[float]], column: str | None, values: Sequence[str]
) -> dict[str, Sequence[Cell]]:
    """Return columns of per-example scores, preceded by the `values` of any breakdown `column`."""
    rounded = {
        metric: [None if math.isnan(score) else round(float(score), 2) for score in metric_scores]
        for metric, metric_scores in scores.items()
    }
    return {**({f"by {column}": values} if column else {}), **rounded}


def _escape_surrogates(cell: Cell) -> Cell:
    """Escape the lone surrogates that undecodable bytes in a file name produce."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _serialize_json(fields: Sequence[str], rows: Rows) -> bytes:
    """Serialize as ASCII, since pycocotools opens files in the system's encoding."""
    lines = (json.dumps(dict(zip(fields, row, strict=True))) for row in rows)
    return ("[\n" + ",\n".join(lines) + "\n]\n").encode()


def _serialize_json_lines(fields: Sequence[str], rows: Rows) -> bytes:
    objects = (dict(zip(fields, row, strict=True)) for row in rows)
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in objects).encode()


def format_csv(fields: Sequence[str], rows: Rows) -> str:
    """Format a table whose first column holds ids. No cell can be evaluated as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_row, (fields, *rows)))
    return buffer.getvalue()


def _serialize_csv(fields: Sequence[str], rows: Rows) -> bytes:
    """Serialize with a byte order mark if non-ASCII, which Excel needs to detect UTF-8."""
    text = format_csv(fields, rows)
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _serialize_workbook(fields: Sequence[str], rows: Rows) -> bytes:
    """Write strings as plain text, never formulas or links, and numbers over 15 digits as text."""
    from xlsxwriter import Workbook

    buffer = io.BytesIO()
    with Workbook(buffer, {"in_memory": True}) as book:
        for start in range(0, max(1, len(rows)), _MAX_ROWS_PER_SHEET):
            sheet = book.add_worksheet()
            sheet.set_column(0, len(fields) - 1, 30)
            for row_index, row in enumerate([fields, *rows[start : start + _MAX_ROWS_PER_SHEET]]):
                for column, cell in enumerate(row):
                    if isinstance(cell, int | float) and abs(cell) < 10**15:
                        sheet.write_number(row_index, column, cell)
                    elif cell is not None:
                        sheet.write_string(row_index, column, str(cell))
    return buffer.getvalue()


def _serialize_parquet(fields: Sequence[str], rows: Rows) -> bytes:
    import pyarrow
    from pyarrow import parquet

    columns = {}
    for index, name in enumerate(fields):
        cells = [row[index] for row in rows]
        is_text = any(isinstance(c, str) or (isinstance(c, int) and abs(c) >= 2**63) for c in cells)
        columns[name] = list(map(str, cells)) if is_text else cells
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def _escape_row(row: Sequence[Cell]) -> list[Cell]:
    return [
        (escape_formula if index else escape_id)(cell) if isinstance(cell, str) else cell
        for index, cell in enumerate(row)
    ]


_WRITERS = {
    ".json": _serialize_json,
    ".jsonl": _serialize_json_lines,
    ".csv": _serialize_csv,
    ".xlsx": _serialize_workbook,
    ".parquet": _serialize_parquet,
}
