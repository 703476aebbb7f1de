"""Tokenizers for the metrics, for text in any script."""

from collections.abc import Callable, Sequence

import regex

from capcli.text.treebank import tokenize_treebank

UNSPACED_SCRIPTS = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
HANGUL = r"\p{Hangul}"

_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED_SCRIPTS}\p{{M}}*")
_NON_ASCII_PUNCTUATION = regex.compile(r"(?![\x00-\x7f’])\p{P}")
_CHARACTER = regex.compile(r"\P{P}\p{M}*")


def tokenize_mixed(text: str) -> list[str]:
    """Split scripts without word spacing into characters, and other text into Treebank tokens."""
    return tokenize_treebank(
        _UNSPACED_CHARACTER.sub(r" \g<0> ", _NON_ASCII_PUNCTUATION.sub(" ", text))
    )


def tokenize_characters(text: str) -> list[str]:
    return _CHARACTER.findall("".join(text.lower().split()))


SCORING_TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "ptb": tokenize_treebank,
    "mixed": tokenize_mixed,
    "char": tokenize_characters,
}


def uses_script(captions: Sequence[str], script: str) -> bool:
    """Return whether more than 2% of `captions` match the regular expression `script`."""
    pattern = regex.compile(script)
    match_count = sum(not text.isascii() and bool(pattern.search(text)) for text in captions)
    return match_count > 0.02 * len(captions)
