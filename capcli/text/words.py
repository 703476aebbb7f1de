"""Split text into a model's words, such that joining them preserves the meaning.

The tokenizer of the metrics is unsuitable: it turns `HER2-` into `her2`, and `€5` into `$ 5`.
"""

from functools import lru_cache
from itertools import chain

import regex

from capcli.config.task import QUESTIONS, Task
from capcli.text.treebank import tokenize_treebank

NON_JOINER = "\u200c"  # zero-width non-joiner, which occurs inside Persian words

_CLITIC = r"'[smd]|'re|'ve|'ll|n't"
_WORD_AND_CLITIC = regex.compile(rf"(?i)(\p{{L}}+)({_CLITIC})")
_TRAILING_PUNCTUATION = ',.;:!?"”»'
# Case distinguishes mM from mm, and is part of names such as HER2, A+ and pT1a.
_CASE_SENSITIVE = regex.compile(r"\p{Ll}\p{Lu}|\p{Lu}[\d+]|\p{Lu}\(?[\p{Pd}−+]\)?$")
_SYMBOL = regex.compile(r"[\p{S}%‰]|\d\p{P}|\p{P}\d|\p{Pd}\)?$")
_NO_SPACE_BEFORE = regex.compile(rf"(?<=\p{{L}}) (?=(?:{_CLITIC})(?: |$))| (?=[,.;:!?](?: |$))")
_LIST_COMMA = regex.compile(r"(?<!\d),|,(?!\d)")


def split_words(text: str, task: Task) -> list[str]:
    """Split `text` into words, dropping quotes and the final period.

    Commas are kept after digits, and everywhere in the question task, whose answers may be lists.
    """
    is_question_task = task is QUESTIONS
    if is_question_task:
        text = _LIST_COMMA.sub(" , ", text)
    words = list(
        chain.from_iterable(_split_chunk(chunk, is_question_task) for chunk in text.split())
    )
    while len(words) > 1 and (words[-1] in ".!" or (is_question_task and words[-1] == "?")):
        words.pop()
    return words


def join_words(words: list[str]) -> str:
    return _NO_SPACE_BEFORE.sub("", " ".join(words))


def has_symbol(word: str) -> bool:
    return bool(_SYMBOL.search(word))


def split_legacy_words(text: str, keep_commas: bool) -> list[str]:
    """Split `text` as the vocabularies of format version 1 do."""
    separators = rf"({NON_JOINER}|(?<!\d),|,(?!\d{{3}}\b))" if keep_commas else f"({NON_JOINER})"
    parts = regex.split(separators, text)
    return [
        w for i, part in enumerate(parts) for w in ([part] if i % 2 else tokenize_treebank(part))
    ]


@lru_cache(maxsize=2**18)
def _split_chunk(chunk: str, keep_commas: bool) -> tuple[str, ...]:
    """Split a whitespace-delimited chunk into words and trailing punctuation."""
    stripped = chunk.replace("’", "'").lstrip('"“„«')
    word = stripped.rstrip(_TRAILING_PUNCTUATION)
    suffix = stripped[len(word) :]
    if word[-1:].isdigit():
        keep_commas = True  # "1, 2" is not "1 2"
        if suffix.startswith(('"', "”")) and len(stripped) == len(chunk):  # inches
            word += '"'
    if len(word) > 2 and word[0] in "'‘" and word[-1] == "'":
        word = word[1:-1]
    match = _WORD_AND_CLITIC.fullmatch(word)
    parts = match.groups() if match else (word,)
    words = [part if _CASE_SENSITIVE.search(part) else part.lower() for part in parts if part]
    return (*words, *(mark for mark in suffix if mark in ".;:!?" or (keep_commas and mark == ",")))
