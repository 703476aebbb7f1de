"""A check that references are in English, by the word lists in METEOR's jar file."""

import re
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from capcli.errors import CapcliError, format_truncated_list
from capcli.evaluation.metrics.corpus import References

_WORD_LISTS = ("function/english.words", "synonym/english.synsets", "synonym/english.exceptions")
_SUFFIXES = ("", "s", "es", "d", "ed", "ing", "ly")
_MIN_ASCII_WORD_LENGTH = 4  # most shorter strings are some English word or abbreviation
_MIN_ENGLISH_FRACTION = 0.6


def check_english(references: References, jar: Path) -> None:
    """Raise CapcliError if too few of the references' words are English."""
    with ZipFile(jar) as archive:
        word_lists = b" ".join(map(archive.read, _WORD_LISTS))
    lexicon = set(re.findall("[a-z]+", word_lists.decode()))
    token_counts = np.bincount(references.tokens, minlength=len(references.ids))
    word_counts = {
        token: int(token_counts[token_id])
        for token, token_id in references.ids.items()
        if _is_word(token)
    }
    unknown_words = [
        word
        for word in word_counts
        if not any(word.removesuffix(suffix) in lexicon for suffix in _SUFFIXES)
    ]
    unknown_count = sum(word_counts[word] for word in unknown_words)
    # One English word is added, so that a single loanword cannot decide for a short text.
    english_fraction = 1 - unknown_count / (1 + sum(word_counts.values()))
    if english_fraction < _MIN_ENGLISH_FRACTION:
        unknown_words.sort(key=lambda word: -word_counts[word])
        raise CapcliError(
            f"METEOR supports only English, and {unknown_count:,} of {sum(word_counts.values()):,} "
            f"words in the references are not English: {format_truncated_list(unknown_words, 3)}. "
            "Remove meteor from --metrics."
        )


def _is_word(token: str) -> bool:
    if token.isascii():
        return token.isalpha() and len(token) >= _MIN_ASCII_WORD_LENGTH
    return any(map(str.isalpha, token))
