"""Validation of a question and its choices. It does not import torch, so it fails fast."""

from collections.abc import Sequence

from capcli.config.decoding import DecodingConfig
from capcli.dataset.records import clean_text
from capcli.errors import UsageError
from capcli.limits import MAX_CHOICES, MAX_QUESTION_CHARACTERS


def validate_question(
    question: str, choices: Sequence[str], decoding: DecodingConfig
) -> tuple[str, list[str]]:
    """Return the normalized question and distinct choices, or raise `UsageError`."""
    if isinstance(choices, str):
        raise UsageError("`choices` must be a list of strings, not one string.")
    question, choices = clean_text(question), list(dict.fromkeys(map(clean_text, choices)))
    if len(choices) > MAX_CHOICES:
        raise UsageError(f"There are {len(choices):,} choices, and the limit is {MAX_CHOICES}.")
    if not (any(map(str.isalnum, question)) and all(choices)):
        raise UsageError("The question must contain a word, and no choice may be empty.")
    for noun, text in [("question", question), *(("choice", choice) for choice in choices)]:
        if len(text) > MAX_QUESTION_CHARACTERS:
            raise UsageError(
                f"The {noun} has {len(text):,} characters, and the limit is "
                f"{MAX_QUESTION_CHARACTERS:,}. Shorten {text[:40]!r}."
            )
    if choices:
        decoding.reject_search_options("does not apply to a multiple-choice question")
    return question, choices
