"""CSV and TSV parsing that tolerates the dialects of spreadsheets and scripts."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

from capcli.annotations.formats.text_lines import parse_id_lines
from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import SOURCE_SUFFIX_PATTERN
from capcli.annotations.schema.header_detection import (
    MAX_HEADER_SEARCH_ROWS,
    build_entries,
    build_missing_header_error,
    find_header_row,
)
from capcli.annotations.schema.headerless import (
    are_plain_texts,
    build_caption_header,
    infer_header,
    read_plain_texts,
    split_alternative_answers,
)
from capcli.annotations.schema.roles import normalize_name
from capcli.annotations.schema.row_extraction import extract_rows
from capcli.annotations.source import Source
from capcli.errors import CapcliError
from capcli.media.views import is_source_name
from capcli.outputs.formula_escaping import ESCAPED_FORMULA, unescape_formula

_DELIMITERS = ",\t;|"
_FILE_NAME_AND_TEXT = re.compile(rf'"?[^,\t;|]+{SOURCE_SUFFIX_PATTERN}"? *([,\t;|])')
_ID_AND_TEXT = re.compile(
    r'"?[^\s,;|]+"?([,\t;|]) *(?:[^\s,;|]+,? +[^\s,;|]+,? +\S|.*[^\x00-\u024f]{4})'
)

Table = list[tuple[int, list[str]]]  # (first line number, cells) of each row


def read_delimited(text: str, path: Path, source: Source) -> list[Row]:
    lines = text.split("\n")
    if not (layout := _find_layout(lines[:MAX_HEADER_SEARCH_ROWS], source)):
        return _read_without_columns(text, lines, path, source)
    start, delimiter, inferred_header = layout
    table = _parse_table(lines, start, delimiter, path)
    has_header = inferred_header is None
    header = inferred_header or table.pop(0)[1]
    is_named = [bool(normalize_name(name)) for name in header]
    unnamed_indexes = [i for i in range(len(header)) if not is_named[i] and any(is_named[:i])]
    for line, cells in table:
        if unnamed_indexes or len(cells) > len(header):
            extra_cells = [
                *cells[len(header) :],
                *(cells[i] for i in unnamed_indexes if i < len(cells)),
            ]
            if any(cell.strip() for cell in extra_cells):
                expected_cells, alternative_fix = "the header has names", "name the column"
                if not has_header:
                    expected_cells, alternative_fix = (
                        "a name and a caption",
                        "add a line that names the columns",
                    )
                raise CapcliError(
                    f"{path}, line {line}: the row has more cells than {expected_cells}. "
                    f"Put text that contains {delimiter!r} in double quotes, or {alternative_fix}."
                )
    if ESCAPED_FORMULA.search(text):
        table = [(line, list(map(unescape_formula, cells))) for line, cells in table]
    name = str(path)
    entries = build_entries(header, ((f"{name}, line {line}", cells) for line, cells in table))
    rows = extract_rows(entries, source, f"{path}, line {start + 1}")
    if not has_header and source.content_type == "questions":
        source.reporter.note(f"{path} has no header. Reading its columns as {', '.join(header)}.")
        return split_alternative_answers(rows, path, source)
    return rows


def _read_without_columns(text: str, lines: list[str], path: Path, source: Source) -> list[Row]:
    if not source.has_questions and (rows := parse_id_lines(text, path, source)):
        return rows
    if source.may_pair_by_position and are_plain_texts(lines[:MAX_HEADER_SEARCH_ROWS]):
        texts = [(line, " ".join(cells)) for line, cells in _parse_table(lines, 0, "\t", path)]
        return read_plain_texts(texts, path, source)
    widest_line = max(lines[:5], key=lambda line: max(map(line.count, _DELIMITERS)))
    widest_line = widest_line or next(filter(str.strip, lines), "")
    cells = [
        cell.strip() for cell in re.split(f"[{_DELIMITERS}]", widest_line[:500]) if cell.strip()
    ]
    raise build_missing_header_error(path, cells, source)


def _find_layout(lines: list[str], source: Source) -> tuple[int, str, list[str] | None] | None:
    """Return the table's first line index, its delimiter, and column names if it has no header."""
    grids = {
        delimiter: [next(csv.reader([line[:50_000]], delimiter=delimiter), []) for line in lines]
        for delimiter in _DELIMITERS
    }
    data_start = next(
        (i for i, line in enumerate(lines) if _FILE_NAME_AND_TEXT.match(line)), len(lines)
    )
    candidates = []
    for delimiter, grid in grids.items():
        role_count, index = find_header_row(grid[:data_start], source)
        candidates.append((role_count, len(grid[index]), -index, delimiter))
    role_count, _, negated_index, delimiter = max(candidates)

    start = next((i for i, line in enumerate(lines) if not _is_title(line)), len(lines))
    if start < len(lines) and not (role_count > 1 and -negated_index <= start):
        for candidate in _order_delimiters(lines[start]):
            grid = grids[candidate][start:]
            if len(grid[0]) > 1 and (header := infer_header(grid, source)):
                return start, candidate, header
    if role_count:
        return -negated_index, delimiter, None
    matches = [_ID_AND_TEXT.match(line) for line in lines[:2] if line.strip()]
    if matches and matches[0] and all(matches) and not source.has_questions:
        return 0, matches[0][1], build_caption_header(grids[matches[0][1]][0])
    return None


def _order_delimiters(line: str) -> str:
    """Return the delimiters to try. One that follows a file name is the only candidate."""
    return match[1] if (match := _FILE_NAME_AND_TEXT.match(line)) else "\t|;,"


def _is_title(line: str) -> bool:
    """Return whether `line` is a title or blank: at most one cell, and no file name."""
    cells = [cell for cell in re.split(f"[{_DELIMITERS}]", line) if cell.strip()]
    return len(cells) < 2 and not re.search(SOURCE_SUFFIX_PATTERN, line)


def _parse_table(lines: list[str], start: int, delimiter: str, path: Path) -> Table:
    try:
        return _parse_quoted(lines, start, delimiter, path)
    except CapcliError:
        if delimiter not in "\t|":
            raise
    # Scripts write these files with no quoting, so quotes are literal characters.
    return [
        (line_number, line.split(delimiter))
        for line_number, line in islice(enumerate(lines, 1), start, None)
    ]


def _parse_quoted(lines: list[str], start: int, delimiter: str, path: Path) -> Table:
    # The csv module's strict mode allows no padding after a closing quote.
    text = re.sub(r'" +$', '"', "\n".join(lines[start:]), flags=re.MULTILINE)
    if f'" {delimiter}' in text and f" {delimiter}" in lines[start]:
        text = re.sub(rf'" +(?={re.escape(delimiter)})', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    table: Table = []
    line = start + 1
    try:
        for cells in reader:
            if start + reader.line_num > line and _has_merged_rows(cells, delimiter):
                raise csv.Error("a quoted cell extends over the following rows")
            table.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise CapcliError(
            f"{path}, line {line}: a cell is too long or wrongly quoted ({error}). "
            "Put the cell in double quotes, and double the quotes inside it."
        ) from error
    return table


def _has_merged_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether a multiline cell appears to contain rows merged by an unbalanced quote."""
    multiline_index = next(i for i, cell in enumerate(cells) if "\n" in cell)
    first_line, *later_lines = (line.split(delimiter) for line in delimiter.join(cells).split("\n"))
    later_lines = [line for line in later_lines if any(cell.strip() for cell in line)]
    for inner_cells in (line.split(delimiter) for cell in cells for line in cell.split("\n")[1:]):
        if len(inner_cells) > 1 and any(
            is_source_name(c) and " " not in c.strip() for c in inner_cells
        ):
            return True
    # For names with no extension, require a full row on each line and the same name pattern.
    name_index = 0 if multiline_index else len(cells) - 1
    if (
        len(cells) < 2
        or is_source_name(cells[name_index])
        or not later_lines
        or len(first_line) < len(cells)
    ):
        return False
    return all(
        len(line) >= len(cells)
        and _get_name_pattern(line[0 if multiline_index else -1])
        == _get_name_pattern(first_line[0 if multiline_index else -1])
        != ""
        and (delimiter in "\t|" or not line[1].startswith(" "))  # as after a comma in prose
        for line in later_lines
    )


def _get_name_pattern(name: str) -> str:
    """Replace each alphanumeric run with `a`, so that `img_01` and `img_207` compare equal."""
    return re.sub(r"[^\W_]+", "a", name.strip())
