"""Inference of the role of each column or JSON field from its name and its values."""

import re

from capcli.annotations.schema import roles
from capcli.annotations.schema.cell_parsing import (
    SOURCE_SUFFIX_PATTERN,
    SPLIT_NAMES,
    are_questions,
    is_url,
)
from capcli.annotations.schema.entries import Entries
from capcli.annotations.source import Source
from capcli.dataset.records import is_missing
from capcli.errors import CapcliError, format_truncated_list
from capcli.media.archive import ImageCell

_SENTENCE = re.compile(r"[^\W\d]+,? [^\W\d]+,? [^\W\d]|[^\W\x00-\u024f]{4}")
_FILE_NAME = re.compile(rf"\w{SOURCE_SUFFIX_PATTERN}\W*$")
_SAMPLE_SIZE = 500
_MAX_CATEGORY_COUNT = 200


def count_roles(header: list[str], source: Source) -> int:
    """Count the roles that `header` names. Return 0 if it has no image, id or text column."""
    matched_roles = {role for role in source.roles if _match_columns(header, role, source)}
    image_pattern = "|".join(
        [roles.FEATURE_COLUMNS, roles.OTHER_SOURCE_COLUMNS, *roles.FALLBACK_IMAGE_TIERS]
    )
    if len(header) > 1 and any(
        roles.matches_pattern(name, image_pattern, "image") for name in header
    ):
        matched_roles.add("image")
    if source.content_type == "references" and roles.has_question_columns(header):
        return max(2, len(matched_roles))
    id_pattern = "|".join([*roles.IMAGE_ID_TIERS, roles.FALLBACK_ID_COLUMNS])
    if (
        "id" not in matched_roles
        and not source.has_questions
        and any(roles.matches_pattern(name, id_pattern) for name in header)
    ):
        matched_roles.add("image")
    is_header = matched_roles & {"image", "id"} or (
        source.text_role in matched_roles and len(header) > 1
    )
    return len(matched_roles - {"group", "case"}) if is_header else 0


def _match_columns(names: list[str], role: str, source: Source) -> list[str]:
    if explicit_name := source.get_explicit_column(role):
        return roles.match_explicit_name(names, explicit_name, role)
    return roles.match_known_names(names, role, source.has_questions)[1]


def find_columns(
    names: list[str], entries: Entries, source: Source, location: str, has_external_captions: bool
) -> dict[str, list[str]]:
    """Return the columns of each role: explicit ones from the options, or else inferred ones.

    The `case` role lists all candidates, most likely first. Raises `CapcliError` if an explicit or
    required column is missing, or a role is ambiguous.
    """
    explicit_roles = [role for role in source.roles if source.get_explicit_column(role)]
    exclusive_roles = [role for role in explicit_roles if role not in ("group", "case")]
    reserved = {name for role in exclusive_roles for name in _match_columns(names, role, source)}
    available = [
        name for name in names if name not in reserved and name not in source.reserved_columns
    ]
    columns: dict[str, list[str]] = {}
    for role in source.roles:
        if (source.is_disabled(role) and role == "case") or (
            role == source.text_role and has_external_captions
        ):
            columns[role] = []
        elif role not in explicit_roles:
            columns[role] = _infer_role_columns(available, role, entries, source, location)
        elif matches := _match_columns(names, role, source):
            columns[role] = (
                matches
                if role == "image"
                else _require_unambiguous_columns(matches, role, source, location)
            )
        else:
            raise CapcliError(
                f"{location}: {source.get_column_flag(role)} {source.get_explicit_column(role)!r} "
                f"is not among {format_truncated_list(names, 20)}."
            )
    if columns.get("case") == columns["image"]:  # the image column as case column disables merging
        columns["case"] = []
    # An explicit id column may also be the image column.
    if source.has_questions and not columns["image"] and "id" in explicit_roles:
        columns["image"] = _match_columns(columns["id"], "image", source)
    key_role = "image" if source.has_questions else "id"
    if not columns["image"] and source.content_type != "answers":
        used = {name for matches in columns.values() for name in matches}
        columns["image"] = _find_image_column_by_values(
            [name for name in available if name not in used], entries, bool(columns["id"])
        )
    if not (columns["image"] or columns[key_role]):
        columns[key_role] = [
            name
            for tier in roles.FALLBACK_IMAGE_TIERS
            for name in available
            if roles.matches_pattern(name, tier)
        ][:1]
        # Next to a separate case column, the fallback column names the slides of each case.
        if key_role == "id" and set(columns.get("case", ())) - set(columns["id"]):
            columns["image"], columns["id"] = columns["id"], []
    if not (columns["image"] or columns["id"] or source.has_questions):
        id_names = [
            name for name in available if roles.matches_pattern(name, roles.FALLBACK_ID_COLUMNS)
        ]
        columns["id"] = id_names if len(id_names) == 1 else []
    if source.content_type == "questions" and not columns["question"]:
        used = {name for role_columns in columns.values() for name in role_columns}
        questions = [
            name for name in available if name not in used and _is_question_column(name, entries)
        ]
        columns["question"] = _require_unambiguous_columns(questions, "question", source, location)
    if (
        not columns["id"]
        and columns["image"]
        and _is_embedded_image_column(columns["image"][0], entries)
    ):
        candidates = [name for name in available if name not in columns["image"]]
        columns["id"] = (
            [] if source.has_questions else _match_columns(candidates, "image", source)[:1]
        )
    if source.may_pair_by_position and _are_all_text_columns(available):
        return columns
    for role in ["image", "question"] if source.has_questions else ["image"]:
        if not columns[role] and (source.content_type == "questions" or not columns["id"]):
            raise CapcliError(
                f"{location}: no {role} column among {format_truncated_list(names, 20)}. "
                + source.get_column_advice(role)
            )
    return columns


def is_question_table(names: list[str], entries: Entries, source: Source) -> bool:
    """Return whether a table of references contains questions and answers, and not captions."""
    if roles.has_caption_name(names):
        return False
    if any(roles.matches_pattern(name, "question|answers?", "answer") for name in names):
        return True
    has_answers = bool(roles.match_known_names(names, "answer", questions=True)[1])
    has_question_ids = roles.match_known_names(names, "id", questions=True)[0] == 0
    if any(
        _is_question_column(name, entries) for name in names if roles.normalize_name(name) == "text"
    ):
        return has_answers or has_question_ids
    return has_question_ids and not _match_columns(names, "reference", source)


def _is_question_column(name: str, entries: Entries) -> bool:
    return are_questions(_sample_distinct_values(name, entries))


def _are_all_text_columns(names: list[str]) -> bool:
    """Return whether no column could identify the rows."""
    text_roles = ("prediction", "reference")
    return all(
        any(roles.match_known_names([name], role, False)[1] for role in text_roles)
        for name in names
    )


def _infer_role_columns(
    names: list[str], role: str, entries: Entries, source: Source, location: str
) -> list[str]:
    if role == "group":
        return _match_columns(
            [name for name in names if _is_identifier_column(name, role, entries)], role, source
        )[:1]
    if role == "case":  # all candidates, the most likely first
        if source.has_questions:  # a question is often about one image of a study
            return []
        candidates = [name for name in names if _is_identifier_column(name, role, entries)]
        return sorted(
            candidates, key=lambda name: roles.match_known_names([name], role, questions=False)[0]
        )
    matches = _match_columns(names, role, source)
    if role == "image":
        features, other_sources = (
            [
                name
                for name in names
                if roles.matches_pattern(name, pattern, role)
                and _is_file_name_column(name, entries)
            ]
            for pattern in (roles.FEATURE_COLUMNS, roles.OTHER_SOURCE_COLUMNS)
        )
        embedded = [name for name in names if _is_embedded_image_column(name, entries)]
        embedded = _match_columns(embedded, role, source) or embedded
        matches = sorted(
            embedded or features or matches or other_sources, key=roles.parse_column_number
        )
    if (
        role == "split" and roles.match_known_names(matches, role, questions=False)[0] > 0
    ):  # `subset` may be a topic
        matches = [name for name in matches if _is_split_column(name, entries)]
    if role == source.text_role and source.content_type == "sources":
        return matches
    return _require_unambiguous_columns(matches, role, source, location)


def _require_unambiguous_columns(
    names: list[str], role: str, source: Source, location: str
) -> list[str]:
    stems = (
        {roles.strip_column_number(name) for name in names}
        if role in roles.MULTI_COLUMN_ROLES
        else set(names)
    )
    if len(stems) > 1 and role != "choice":
        raise _build_ambiguity_error(list(dict.fromkeys(names)), role, source, location)
    return list(dict.fromkeys(names))


def _build_ambiguity_error(
    names: list[str], role: str, source: Source, location: str
) -> CapcliError:
    is_selectable = source.accepts_column(role) and len(set(map(str.strip, names))) == len(names)
    advice = (
        f"Choose with {source.get_column_flag(role)}" if is_selectable else "Remove all but one"
    )
    return CapcliError(
        f"{location}: the {role} could be in {format_truncated_list(names)}. {advice}."
    )


def _find_image_column_by_values(names: list[str], entries: Entries, has_ids: bool) -> list[str]:
    """Return the only column of file names. Fall back to a URL column if there are no ids."""
    url_columns = [
        name for name in names if any(map(is_url, _sample_distinct_values(name, entries)))
    ]
    file_columns = [
        name for name in names if name not in url_columns and _is_file_name_column(name, entries)
    ]
    return (
        file_columns
        if len(file_columns) == 1
        else []
        if has_ids or file_columns
        else url_columns[:1]
    )


def _is_embedded_image_column(name: str, entries: Entries) -> bool:
    return isinstance(entries[0][1].get(name), ImageCell)


def is_categorical_column(name: str, entries: Entries) -> bool:
    """Return whether the column has few, short values, by which scores can be broken down.

    This excludes personal names, dates of birth and free-text notes, which are not stored.
    """
    values = _sample_distinct_values(name, entries)
    is_repeated = len(values) <= max(2, min(_MAX_CATEGORY_COUNT, len(entries) // 2))
    return bool(values) and is_repeated and all(len(value) <= 100 for value in values)


def _is_split_column(name: str, entries: Entries) -> bool:
    return any(
        value.casefold().rstrip(".") in SPLIT_NAMES
        for value in _sample_distinct_values(name, entries)
    )


def _is_file_name_column(name: str, entries: Entries) -> bool:
    values = _sample_distinct_values(name, entries)
    return 2 * sum(bool(_FILE_NAME.search(value[-50:])) for value in values) > len(values)


def _sample_distinct_values(name: str, entries: Entries) -> set[str]:
    step = len(entries) // _SAMPLE_SIZE + 1
    values = {
        str(value).strip() for _, cells in entries[::step] if (value := cells.get(name)) is not None
    }
    return {value for value in values if value and not is_missing(value)}


def _is_identifier_column(name: str, role: str, entries: Entries) -> bool:
    """Return whether a column with a group or case name also has identifier-like values.

    A `subject` may be a topic, and a `case` may be a clinical history or a diagnosis.
    """
    tier = roles.match_known_names([name], role, questions=False)[0]
    if tier < 0 or not (values := _sample_distinct_values(name, entries)):
        return False
    if 2 * sum(len(value.split()) > 4 for value in values) > len(values):
        return False
    has_digits = 2 * sum(any(map(str.isdigit, value)) for value in values) > len(values)
    is_patient = role == "group" and tier == 0
    return is_patient or has_digits or roles.normalize_name(name).endswith("id") or len(values) > 20


def check_unused_text_columns(
    selected: list[str], unused: list[str], entries: Entries, source: Source
) -> None:
    """Raise `CapcliError` if an unused column has sentences and may be the real text column.

    The check is skipped if the `selected` column is explicit or has an unambiguous name.
    """
    role = source.text_role
    if selected:
        if source.get_explicit_column(role) or source.has_questions:
            return
        tier = roles.match_known_names(selected, role, questions=False)[0]
        if not (tier > 0 if role == "prediction" else tier > 1):
            return
        unused = [
            name
            for name in unused
            if len(_sample_distinct_values(name, entries)) > 1 or len(entries) == 1
        ]
        if role == "prediction":
            unused = [
                name
                for name in unused
                if not roles.matches_pattern(name, roles.GROUND_TRUTH_COLUMNS, "reference")
            ]
    for location, cells in entries:
        for name in unused:
            if _SENTENCE.search(str(cells.get(name))[:200]):
                if selected:
                    raise _build_ambiguity_error([selected[0], name], role, source, location)
                raise CapcliError(
                    f"{location}: no {role} column is known, but {name!r} contains text. "
                    f"{source.get_column_advice(role, name.strip())} "
                    f"If these images have no {role}s, remove the column."
                )
