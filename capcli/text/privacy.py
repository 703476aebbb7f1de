"""Keep identifiers and names out of a model's vocabulary, which is readable in its file.

A token is private if it has many digits, or occurs in few training groups (patients, cases or
distinct images). Text that needs a private token is spelled from smaller pieces instead.
"""

import math
import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from capcli.text.vocabulary import (
    PIECE_PREFIX,
    RESERVED_COUNT,
    SubwordVocabulary,
    Vocabulary,
    WordVocabulary,
    split_runs,
)

MAX_TOKEN_DIGITS = 3
_MIN_GROUPS = 5
_MIN_GROUP_FRACTION = 0.25  # lowers _MIN_GROUPS on tiny datasets
# Always included in full, so that the character set does not reveal the private words.
_BASE_ALPHABET = string.ascii_lowercase + string.digits


def choose_min_groups(group_count: int) -> int:
    """Return the number of groups in which a token must occur, out of `group_count`."""
    scaled = max(2, math.ceil(_MIN_GROUP_FRACTION * group_count))
    return min(_MIN_GROUPS, scaled, group_count)


def has_many_digits(token: str) -> bool:
    """Count digits across separators too, as in dates and phone numbers."""
    return sum(map(str.isdigit, token)) > MAX_TOKEN_DIGITS


@dataclass(frozen=True)
class PrivacyFilter:
    """Builds vocabularies without private tokens."""

    texts: Sequence[tuple[int, str]]  # (group label, text) of all training text
    min_groups: int

    def filter_vocabulary(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return a vocabulary that can spell all that `vocabulary` can, without private tokens."""
        if isinstance(vocabulary, SubwordVocabulary):
            return self._filter_subwords(vocabulary)
        tokens = self._select_tokens(vocabulary.tokens, vocabulary.split_words)
        return WordVocabulary(tokens=tokens, splitter=vocabulary.splitter)

    def extend_vocabulary(self, vocabulary: WordVocabulary, words: Sequence[str]) -> WordVocabulary:
        """Append `words`, or the pieces that spell the private ones. Existing ids are unchanged."""
        tokens = (*vocabulary.tokens, *self._select_tokens(words, vocabulary.split_words))
        return WordVocabulary(tokens=tuple(dict.fromkeys(tokens)), splitter=vocabulary.splitter)

    def _select_tokens(
        self, words: Sequence[str], split_words: Callable[[str], list[str]]
    ) -> tuple[str, ...]:
        word_groups = self._collect_groups(split_words)
        private_words = {w for w in words if not self._is_public(w, word_groups[w])}
        if not private_words:
            return tuple(words)
        run_groups: dict[str, set[int]] = defaultdict(set)
        for word, groups in word_groups.items():
            for run in split_runs(word):
                run_groups[run.strip()] |= groups
        characters = set(_BASE_ALPHABET).union(*private_words)
        pieces = characters | {f" {character}" for character in characters}
        pieces |= {
            run
            for word in private_words
            for run in split_runs(word)
            if self._is_public(run.strip(), run_groups[run.strip()])
        }
        public_words = [word for word in words if word not in private_words]
        return (*public_words, *(PIECE_PREFIX + piece for piece in sorted(pieces)))

    def _filter_subwords(self, vocabulary: SubwordVocabulary) -> SubwordVocabulary:
        id_groups = self._collect_groups(vocabulary.encode)
        ids = {token: index for index, token in enumerate(vocabulary.tokens, RESERVED_COUNT)}
        # A token also occurs wherever it is merged into a longer one.
        for left, right in reversed(vocabulary.merges):
            for part in (left, right):
                id_groups[ids[part]] |= id_groups[ids[left + right]]
        tokens, merges = {token for token in vocabulary.tokens if len(token) == 1}, []
        for left, right in vocabulary.merges:
            token_id = ids[left + right]
            is_public = len(id_groups[token_id]) >= self.min_groups and not has_many_digits(
                vocabulary.decode([token_id])
            )
            if is_public and {left, right} <= tokens:
                tokens.add(left + right)
                merges.append((left, right))
        ordered_tokens = tuple(token for token in vocabulary.tokens if token in tokens)
        return SubwordVocabulary(tokens=ordered_tokens, merges=tuple(merges))

    def _is_public(self, text: str, groups: set[int]) -> bool:
        return len(text) == 1 or (len(groups) >= self.min_groups and not has_many_digits(text))

    def _collect_groups[Token: Hashable](
        self, tokenize: Callable[[str], Iterable[Token]]
    ) -> dict[Token, set[int]]:
        """Map each token to at most `min_groups` of the groups in which it occurs."""
        groups: dict[Token, set[int]] = defaultdict(set)
        frequent_tokens: set[Token] = set()
        for label, text in self.texts:
            for token in set(tokenize(text)) - frequent_tokens:
                groups[token].add(label)
                if len(groups[token]) >= self.min_groups:
                    frequent_tokens.add(token)
        return groups
