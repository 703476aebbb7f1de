"""Normalization and accuracy of a single answer."""

from functools import lru_cache

import regex

from capcli.dataset.records import VQA_ANNOTATORS, Record
from capcli.evaluation.metrics.vqa import NUMBER_WORDS, compute_consensus_accuracy

# "A" is an article only at the start of a phrase, and not in "vitamin A deficiency".
_ARTICLE = regex.compile(
    r"\b(?:the|an|(?<=^\W*|\b(?:at|by|for|from|in|is|near|of|on|to|under|with) )a)"
    r"(?= (?!(?:positive|negative|and|or)\b)[\p{L}\d])"
)
_LIST_COMMA = regex.compile(r"(?<!\d),|,(?!\d)|[，、]")
_IGNORED_PUNCTUATION = regex.compile(
    r"(?<=\d),(?=\d{3}\b)|(?<!\d)['’\"“”]|(?<=^\s*['\"“].*)['’\"”]"  # but 5" is not 5'
)
_WORD_BREAK = regex.compile(r"(?<=\p{L})-(?=[\p{L}\d])|(?<=\d)-(?=\p{L})")
# Numbers, words, and each symbol that is not sentence punctuation.
_TOKEN = regex.compile(r"\d+(?:[.,:/]\d+)*|[\p{L}\p{M}]+|[^\s.!?;:()\[\]_。？！]")


@lru_cache(maxsize=2**16)
def normalize_answer(answer: str) -> frozenset[str]:
    """Split an answer into its comma-separated items, and normalize each.

    Removes case, articles and sentence punctuation, and converts number words to digits.
    """
    text = regex.sub(r"[\p{Pd}−]", "-", _IGNORED_PUNCTUATION.sub("", answer.casefold()))
    text = regex.sub(r"(?<![\w.])\.(?=\d)", "0.", _WORD_BREAK.sub("_", text))
    items = (_TOKEN.findall(_ARTICLE.sub("", item)) for item in _LIST_COMMA.split(text))
    normalized_items = {
        " ".join(NUMBER_WORDS.get(token, token) for token in item) for item in items if item
    }
    return frozenset(normalized_items or {answer})


def score_answer(answer: str, record: Record) -> float:
    """Return the accuracy of `answer` in [0, 1], by VQA consensus or by exact match."""
    references = record.captions
    # Repeated references are annotators' votes. Distinct ones are alternatives, each correct.
    if len(references) == VQA_ANNOTATORS or len(references) > max(3, len(set(references))):
        return compute_consensus_accuracy(answer, references)
    if record.choices:
        return float(answer in references)
    return float(normalize_answer(answer) in map(normalize_answer, references))
