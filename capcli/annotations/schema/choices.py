"""Matching of answers to a question's choices, by text or by letter."""

from dataclasses import replace

from capcli.annotations.rows import Row
from capcli.dataset.records import is_missing
from capcli.errors import CapcliError, format_truncated_list


def resolve_choice_answers(rows: list[Row]) -> list[Row]:
    """Replace each answer with the text of its choice.

    If an answer such as `B` matches both a text and a letter, the other rows' convention decides.
    """
    matches = [
        (_match_choice_by_text(answer, row), _match_choice_by_letter(answer, row))
        for row in rows
        if row.choices
        for answer in row.captions
    ]
    has_texts = any(text and not letter for text, letter in matches)
    has_letters = any(letter and not text for text, letter in matches)

    def resolve_answer(answer: str, row: Row) -> str:
        text, letter = _match_choice_by_text(answer, row), _match_choice_by_letter(answer, row)
        if text and letter and text != letter and has_texts == has_letters:
            raise CapcliError(
                f"{row.location}: the answer {answer!r} could be the choice {text!r}, or the "
                f"letter of {letter!r}. Write every answer as a letter, or every one as text."
            )
        if choice := (letter or text) if has_letters and not has_texts else (text or letter):
            return choice
        if len(row.captions) > 1 or is_missing(answer):  # an annotator may write anything
            return answer
        raise CapcliError(
            f"{row.location}: the answer {answer!r} is not among the choices "
            f"({format_truncated_list(list(filter(None, row.choices)))}). "
            "Write the text or the letter of one."
        )

    return [
        replace(
            row,
            captions=tuple(resolve_answer(answer, row) for answer in row.captions),
            # Sort, so that tie-breaking cannot favor the index at which a file lists its answers.
            choices=tuple(sorted(set(row.choices) - {""})),
        )
        if row.choices
        else row
        for row in rows
    ]


def _match_choice_by_text(answer: str, row: Row) -> str | None:
    if answer in row.choices:
        return answer
    matches = {
        choice for choice in row.choices if _normalize_choice(choice) == _normalize_choice(answer)
    }
    return matches.pop() if len(matches) == 1 else None


def _match_choice_by_letter(answer: str, row: Row) -> str | None:
    return dict(zip("abcdefghij", row.choices, strict=False)).get(
        _normalize_choice(answer).strip("()")
    )


def _normalize_choice(text: str) -> str:
    return text.casefold().rstrip(".")
