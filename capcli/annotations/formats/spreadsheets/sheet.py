"""A sparse sheet of displayed text, whose cost depends only on its non-blank cells."""

from bisect import bisect_right
from collections import defaultdict
from itertools import product
from pathlib import Path

from xlrd import colname

from capcli.annotations.formats.spreadsheets.number_formats import NumberFormat
from capcli.annotations.source import build_size_limit_error
from capcli.errors import format_truncated_list
from capcli.limits import MAX_ANNOTATION_VALUES

UNKNOWN_FORMAT = (
    "the displayed text of {cells} cannot be determined from the file, so the stored values were "
    "read, with dates as YYYY-MM-DD. If they are ids or texts, format those cells as Text."
)
UNCALCULATED_FORMULA = (
    "the formulas in {cells} have no stored result and were read as empty. "
    "Open and save the workbook in a spreadsheet program to calculate them."
)
ERROR_VALUE = "the error values in {cells} were read as empty."


class Sheet:
    """Collects one sheet's cells. Row and column indexes start at 0."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self._path = path
        self._rows: dict[int, list[str]] = {}
        self._column_count = 0
        self._merges: list[tuple[int, int, int]] = []
        self._ranges: list[tuple[range, range, str]] = []
        self._range_cell_count = 0
        self._flagged_cells: dict[str, list[str]] = defaultdict(list)  # by note template

    @property
    def cell_count(self) -> int:
        """The size of its table: non-blank rows times columns."""
        return len(self._rows) * self._column_count

    def set_text(self, row: int, column: int, text: str) -> None:
        """Store `text`, unless it is blank."""
        if not text or text.isspace():
            return
        cells = self._rows.get(row)
        if cells is None or column >= self._column_count:
            cells = self._rows.setdefault(row, [])
            self._column_count = max(self._column_count, column + 1)
            check_cell_count(self._path, max(row, self.cell_count))
        if column == len(cells):
            cells.append(text)
        else:
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text

    def fill_range(self, rows: range, columns: range, text: str) -> None:
        """Store `text` in each cell. A range is expanded only after all have passed the limit."""
        if len(rows) == len(columns) == 1:
            self.set_text(rows.start, columns.start, text)
            return
        self._range_cell_count += len(rows) * len(columns)
        check_cell_count(self._path, max(self._range_cell_count, len(rows) * columns.stop))
        self._ranges.append((rows, columns, text))

    def set_number(self, row: int, column: int, value: float, number_format: NumberFormat) -> None:
        """Store `value` as `number_format` displays it."""
        text, is_exact = number_format.format_number(value)
        self.set_text(row, column, text)
        if not is_exact:
            self.flag_cell(row, column, UNKNOWN_FORMAT)

    def flag_cell(self, row: int, column: int, note_template: str) -> None:
        """List the cell in the note that `note_template` describes."""
        self._flagged_cells[note_template].append(f"{colname(column)}{row + 1}")

    def add_merge(self, first_row: int, last_row: int, column: int) -> None:
        """Record a merged range, whose value is in `first_row` and `column`."""
        if last_row > first_row:
            self._merges.append((first_row, last_row, column))

    def build_rows(self) -> list[list[str]]:
        """Return the rows, with merged values filled downwards.

        Only the first row is padded to the sheet's width, and blank rows share one empty list.
        """
        for row_range, column_range, text in self._ranges:
            for position in product(row_range, column_range):
                self.set_text(*position, text)
        row_indexes, fill_count = sorted(self._rows), 0
        for first_row, last_row, column in self._merges:
            if column < len(cells := self._rows.get(first_row, [])):
                start, stop = (bisect_right(row_indexes, row) for row in (first_row, last_row))
                check_cell_count(self._path, fill_count := fill_count + stop - start)
                for row in row_indexes[start:stop]:
                    self.set_text(row, column, cells[column])
        rows: list[list[str]] = [[]] * (max(row_indexes, default=-1) + 1)
        for row, cells in self._rows.items():
            rows[row] = cells
        if rows:
            rows[0] = rows[0] + [""] * (self._column_count - len(rows[0]))
        return rows

    def format_notes(self) -> list[str]:
        """Return one note for each kind of cell whose displayed text was not read."""
        return [
            f"{self._path.name}, sheet {self.name}: "
            f"{template.format(cells=format_truncated_list(cells, 3))}"
            for template, cells in self._flagged_cells.items()
        ]


def check_cell_count(path: Path, cell_count: int) -> None:
    """Raise `CapcliError` if `cell_count` exceeds the limit for a workbook."""
    if cell_count > MAX_ANNOTATION_VALUES:
        raise build_size_limit_error(path, f"spans more than {MAX_ANNOTATION_VALUES:,} cells")
