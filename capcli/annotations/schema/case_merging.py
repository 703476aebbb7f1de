"""Merging of the rows that are views of one case into one row."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from capcli.annotations.rows import Row, merge_fields
from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.annotations.source import Source
from capcli.dataset.records import ImageId
from capcli.errors import CapcliError, format_truncated_list

_Case = tuple[ImageId | None, list[Row]]  # its name in the case column, and its rows


def merge_case_rows(
    rows: list[Row], columns: Mapping[str, Sequence[ImageId | None]], source: Source
) -> tuple[list[Row], list[str]]:
    """Merge the rows of each case, according to one of the candidate `columns`.

    `columns` maps each candidate to its value per row. Unless `--case-column` is set, the first
    candidate in which the views of most cases share their text is used.

    Returns the merged rows, and a list of the selected column or an empty list.
    """
    for column, names in columns.items():
        cases = _group_rows_by_case(rows, names)
        multi_view = [case for case in cases if len({row.images for row in case[1]}) > 1]
        labeled = [case for case in multi_view if any(row.is_labeled for row in case[1])]
        conflicting = [case for case in labeled if len(_collect_view_texts(case[1])) > 1]
        if not source.case_column and (
            not multi_view or 2 * len(conflicting) >= max(1, len(labeled))
        ):
            continue
        if conflicting:
            _report_conflicting_texts(conflicting, column, source)
        if multi_view and not source.case_column:
            source.reporter.note(
                f"Rows that share a value of {column} are the views of one case."
                + source.get_advice("case_column", " --case-column none keeps them apart.")
            )
        name_counts = Counter(
            (name, case_rows[0].split, case_rows[0].question) for name, case_rows in cases
        )
        merged_rows = []
        for name, case_rows in cases:
            is_unique_id = (
                name_counts[name, case_rows[0].split, case_rows[0].question] == 1
                and not case_rows[0].question
            )
            merged_rows.append(_merge_rows(case_rows, name if is_unique_id else None, source))
        return merged_rows, [column]
    return rows, []


def _group_rows_by_case(rows: list[Row], names: Sequence[ImageId | None]) -> list[_Case]:
    """Group rows by case. The key includes the group, as studies may be numbered per patient."""
    cases: dict[object, _Case] = {}
    splits: dict[object, str | None] = {}
    for index, (row, name) in enumerate(zip(rows, names, strict=True)):
        key = index if name is None else (row.group, normalize_id(name).casefold(), row.question)
        # A split on a case's first row also applies to its following rows.
        split = splits[key] = row.split or splits.get(key)
        cases.setdefault((key, split), (name, []))[1].append(row)
    return list(cases.values())


def _collect_view_texts(rows: list[Row]) -> set[frozenset[str]]:
    """Return the distinct caption sets of the views, ignoring unlabeled ones (merged cells)."""
    texts: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for row in rows:
        if row.is_labeled:
            texts[row.images].update(row.captions)
    return set(map(frozenset, texts.values()))


def _report_conflicting_texts(cases: list[_Case], column: str, source: Source) -> None:
    names = format_truncated_list([name for name, _ in cases], 3)
    if not source.case_column:
        advice = (
            f"--case-column {column.strip()!r} keeps all of a case's texts, and "
            "--case-column none keeps the rows apart."
        )
        raise CapcliError(
            f"{cases[0][1][0].location}: most rows that share a value of {column} share their "
            f"text, but those of {names} differ. "
            + source.get_advice("case_column", advice, "Give each case one text.")
        )
    source.reporter.note(f"The rows of {names} differ in their text, and all the texts are kept.")


def _merge_rows(rows: list[Row], name: ImageId | None, source: Source) -> Row:
    first, *others = dict.fromkeys(image for row in rows for image in row.images)
    ids = {row.id for row in rows} - {None}
    if len(ids) > 1 and source.id_column:
        raise CapcliError(
            f"{rows[0].location}: this case has the ids "
            f"{format_truncated_list(sorted(map(str, ids)), 3)}. "
            f"Give it one{source.get_advice('id_column', ', or omit --id-column')}."
        )
    case_id = next((row.id for row in rows if row.id is not None), None)
    if name is not None and not source.id_column and not (len(ids) == 1 and len(rows) > 1):
        case_id = name
    texts = [text for row in rows for text in row.captions]
    return replace(
        rows[0],
        image=first,
        additional_images=tuple(others),
        id=case_id,
        fields=merge_fields(rows),
        captions=rows[0].captions if len(rows) == 1 else tuple(dict.fromkeys(texts)),
    )
