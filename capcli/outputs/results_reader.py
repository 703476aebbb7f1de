"""The exact inverse of `write_results`, for files that are unmodified since capcli wrote them."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from capcli.outputs.formula_escaping import unescape_formula


def read_results(path: Path) -> list[tuple[Any, str]]:
    """Return the id and the text of each row. A workbook returns numeric ids as floats."""
    return [(row[0], row[1]) for row in _READERS[path.suffix.lower()](path)]


def _read_json(path: Path) -> Iterable[Sequence[Any]]:
    return (list(row.values()) for row in json.loads(path.read_bytes()))


def _read_json_lines(path: Path) -> Iterable[Sequence[Any]]:
    return (list(json.loads(line).values()) for line in path.read_bytes().splitlines())


def _read_csv(path: Path) -> Iterable[Sequence[Any]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [list(map(unescape_formula, row)) for row in csv.reader(file)][1:]


def _read_workbook(path: Path) -> Iterable[Sequence[Any]]:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        return [row for sheet in sheets for row in sheet.to_python()[1:]]


def _read_parquet(path: Path) -> Iterable[Sequence[Any]]:
    from pyarrow import parquet

    return zip(*parquet.read_table(path).to_pydict().values(), strict=True)


_READERS: dict[str, Callable[[Path], Iterable[Sequence[Any]]]] = {
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".csv": _read_csv,
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet,
}
