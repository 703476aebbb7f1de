"""Detection of the header row of a delimited file or sheet, and conversion of rows to entries."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from capcli.annotations.schema.column_inference import count_roles
from capcli.annotations.schema.entries import Entries
from capcli.annotations.schema.headerless import infer_header
from capcli.annotations.schema.roles import normalize_name
from capcli.annotations.schema.split_names import infer_split
from capcli.annotations.source import Source
from capcli.errors import CapcliError, format_truncated_list
from capcli.media.views import is_source_name

MAX_HEADER_SEARCH_ROWS = 50
_MAX_TITLE_LINES = 5  # above a header that names a single role


def build_entries(header: list[str], rows: Iterable[tuple[str, list[str]]]) -> Entries:
    """Pair cells with column names, skipping the repeated headers of concatenated files."""
    names = [name + " " * header[:i].count(name) for i, name in enumerate(header)]  # all distinct
    normalized_header, empty_cells = (
        list(map(normalize_name, header)),
        dict.fromkeys(names),  # pads short rows
    )
    return [
        (location, empty_cells | dict(zip(names, cells, strict=False)))
        for location, cells in rows
        if not (
            cells
            and len(cells[0]) < 100
            and normalize_name(cells[0]) == normalized_header[0]
            and list(map(normalize_name, cells)) == normalized_header
        )
    ]


def find_header_row(rows: Sequence[Sequence[str]], source: Source) -> tuple[int, int]:
    """Return the role count and the index of the most likely header, or (0, 0) if there is none.

    A row that names a single role is data, such as the answer `photo`, if it follows a row of the
    same width.
    """
    candidates = [(0, 0, 0)]
    earlier_widths: list[int] = []
    for index, row in enumerate(rows[:MAX_HEADER_SEARCH_ROWS]):
        if cells := [cell for cell in row if cell.strip()]:
            if len(cells) > 1:
                is_below_data = len(cells) in earlier_widths
            else:
                is_below_data = source.may_pair_by_position and bool(earlier_widths)
            is_below_data |= len(earlier_widths) > _MAX_TITLE_LINES
            if (role_count := count_roles(cells, source)) > is_below_data:
                candidates.append((role_count, len(cells), -index))
            earlier_widths.append(len(cells))
    role_count, _, negated_index = max(candidates)
    return role_count, -negated_index


def select_sheet_tables(
    sheets: Iterable[tuple[str, list[list[str]]]], path: Path, source: Source
) -> Iterator[tuple[str | None, Entries]]:
    """Yield (split, entries) for each split's sheet, or (None, entries) for the only table."""
    rows_by_sheet = dict(sheets)
    if source.sheet:
        names = [
            name for name in rows_by_sheet if normalize_name(name) == normalize_name(source.sheet)
        ]
        if not names:
            raise CapcliError(
                f"{path} has no sheet {source.sheet!r} among "
                f"{format_truncated_list(rows_by_sheet, 20)}."
            )
        rows_by_sheet = {names[0]: rows_by_sheet[names[0]]}
    headers = {name: _find_sheet_header(rows, source) for name, rows in rows_by_sheet.items()}
    max_role_count = max((role_count for role_count, _ in headers.values()), default=0)
    tables = [
        name
        for name, (role_count, _) in headers.items()
        if role_count and (role_count >= min(max_role_count, 2) or infer_split(name))
    ]
    if not tables:
        rows = [
            row
            for sheet_rows in rows_by_sheet.values()
            for row in sheet_rows[:MAX_HEADER_SEARCH_ROWS]
        ]
        cells = max((list(filter(None, row)) for row in rows), key=len, default=[])
        raise build_missing_header_error(path, cells, source)
    if len(tables) > 1 and not all(map(infer_split, tables)):
        advice = source.get_advice("sheet", f"Choose one, as in --sheet {tables[0]!r}", "Keep one")
        raise CapcliError(
            f"{path} has tables in the sheets {format_truncated_list(tables)}. {advice}, "
            "or name the sheets train, val and test."
        )
    if skipped_sheets := [
        name for name, rows in rows_by_sheet.items() if rows and name not in tables
    ]:
        source.reporter.note(
            f"{path.name}: skipping the sheets {format_truncated_list(skipped_sheets)}."
        )
    for name in tables:
        rows, start = rows_by_sheet[name], headers[name][1]
        header = (
            rows[start] if start >= 0 else infer_header(rows[:MAX_HEADER_SEARCH_ROWS], source) or []
        )
        header = [
            (header[i] if i < len(header) else "") or (f"column {i + 1}" if i else "")
            for i in range(max(map(len, rows)))
        ]
        body = [
            (f"{path}, sheet {name}, row {index + 1}", rows[index])
            for index in range(start + 1, len(rows))
            if rows[index]
        ]
        yield infer_split(name) if len(tables) > 1 else None, build_entries(header, body)


def build_missing_header_error(path: Path, cells: Sequence[str], source: Source) -> CapcliError:
    """Build the error for a table with no known column. `cells` are those of its widest row."""
    if not cells:
        return CapcliError(f"{path} is empty.")
    required = ["image", source.text_role]
    if source.has_questions:
        required.insert(1, "question")
    add_header = f"a first line that names its columns: {', '.join(required)}."
    if len(cells) < 2 or not all(map(_may_be_column_name, cells)):
        return CapcliError(f"{path} has no header. Add {add_header}")
    advice = f"Rename the columns to {', '.join(required)}."
    if all(map(source.accepts_column, required)):
        advice = f"Select the columns with {', '.join(map(source.get_column_flag, required))}."
    elif source.accepts_column("image"):
        advice = source.get_column_advice("image")
    return CapcliError(
        f"{path}: no image column among {format_truncated_list(cells, 20)}. {advice} "
        f"If that row is data, add {add_header}"
    )


def _may_be_column_name(cell: str) -> bool:
    return len(cell.split()) <= 4 and len(cell) <= 60 and not is_source_name(cell)


def _find_sheet_header(rows: list[list[str]], source: Source) -> tuple[int, int]:
    """Return the header's role count and its row index, which is -1 for an inferred header."""
    if rows and infer_header(rows[:MAX_HEADER_SEARCH_ROWS], source):
        return 2, -1
    return find_header_row(rows, source)
