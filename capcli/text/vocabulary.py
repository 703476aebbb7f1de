"""Word and subword vocabularies, which convert between text and token ids."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import regex

from capcli.config.options import FrozenModel
from capcli.config.task import CAPTIONS, QUESTIONS
from capcli.text.scoring_tokens import UNSPACED_SCRIPTS
from capcli.text.treebank import join_tokens
from capcli.text.words import join_words, split_legacy_words, split_words

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Reserved ids have no text form, so no caption can contain one.
PAD, START, END, UNKNOWN = range(4)
RESERVED_COUNT = 4

# Marks a word vocabulary's token as a piece of a word. No word contains a space. The rest of the
# token is appended to the text as it is, so a piece that starts a word begins with another space.
PIECE_PREFIX = "## "

_RUN = regex.compile(r" ?(?:\p{L}+|\d+|.)")
_REPLACEMENT_CHARACTER = "\ufffd"  # the result of decoding an incomplete UTF-8 sequence


class _Vocabulary(FrozenModel, ABC):
    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_without_spelling(self, text: str) -> list[int]:
        """Encode `text`, with UNKNOWN for each word that a word vocabulary has no token for."""
        return self.encode(text)

    def describe_ids(self) -> dict[str, Any]:
        """Describe the id-to-token mapping. Vocabularies are compatible if the results match."""
        return self.model_dump(exclude={"splitter"})


class WordVocabulary(_Vocabulary):
    """Words, lowercased unless their case is significant, and pieces that spell rarer words."""

    kind: Literal["word"] = "word"
    tokens: tuple[str, ...]
    # Format version 1 always used "treebank".
    splitter: Literal["treebank", "captions", "questions"] = "treebank"

    @property
    def size(self) -> int:
        return RESERVED_COUNT + len(self.tokens)

    def encode(self, text: str, may_spell: Callable[[str], bool] | None = None) -> list[int]:
        """Encode `text`, spelling from pieces each word that has no token if `may_spell(word)`.

        By default a word is spelled unless it has a token in another letter case.
        """
        ids, encoded = self._ids, []
        for word in self.split_words(text):
            token_id = ids.get(word) or ids.get(word.lower(), UNKNOWN)
            is_exact = token_id != UNKNOWN and self.tokens[token_id - RESERVED_COUNT] == word
            if not is_exact and (may_spell(word) if may_spell else token_id == UNKNOWN):
                encoded += self._spell_word(word) or self._spell_word(word.lower()) or [token_id]
            else:
                encoded.append(token_id)
        return encoded

    def encode_without_spelling(self, text: str) -> list[int]:
        return self.encode(text, may_spell=lambda _: False)

    def has_word(self, word: str) -> bool:
        return word in self._ids

    def decode(self, ids: Sequence[int]) -> str:
        words: list[str] = []
        for token in (self.tokens[i - RESERVED_COUNT] for i in ids if i >= RESERVED_COUNT):
            if words and _is_continuation(token):
                words[-1] += token.removeprefix(PIECE_PREFIX)
            else:
                words.append(token.removeprefix(PIECE_PREFIX).lstrip(" "))
        return self._join(words)

    def decode_word_spans(self, ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Return the words to display, each with its slice of `ids`."""
        starts = [
            index
            for index, token_id in enumerate(ids)
            if not (index and token_id >= RESERVED_COUNT)
            or not _is_continuation(self.tokens[token_id - RESERVED_COUNT])
        ]
        return [
            (self.decode(ids[start:end]), slice(start, end))
            for start, end in pairwise([*starts, len(ids)])
        ]

    def list_token_bytes(self) -> list[str]:
        """Return the UTF-8 bytes that each token appends to a text, decoded as Latin-1."""
        texts = (
            token.removeprefix(PIECE_PREFIX)
            if token.startswith(PIECE_PREFIX)
            else self._join(["a", token])[1:]
            for token in self.tokens
        )
        return [text.encode().decode("latin-1") for text in texts]

    def split_words(self, text: str) -> list[str]:
        if self.splitter == "treebank":  # format version 1 kept commas only in answer lists
            return split_legacy_words(text, keep_commas="," in self._ids)
        return split_words(text, QUESTIONS if self.splitter == QUESTIONS.name else CAPTIONS)

    def _spell_word(self, word: str) -> list[int]:
        """Return the ids of its runs, or else of their characters. Empty if a piece is missing."""
        piece_ids = self._piece_ids
        pieces: list[str] = []
        for run in split_runs(word):
            pieces += [run] if run in piece_ids else regex.findall(" ?.", run)
        return [piece_ids[p] for p in pieces] if piece_ids.keys() >= set(pieces) else []

    def _join(self, words: list[str]) -> str:
        if self.splitter == "treebank":
            return join_tokens(words).replace(" ,", ",")
        return join_words(words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Token ids by word. A lowercased word is an alias, unless it is itself a token."""
        entries = list(enumerate(self.tokens, RESERVED_COUNT))
        return {word.lower(): i for i, word in entries[::-1]} | {word: i for i, word in entries}

    @cached_property
    def _piece_ids(self) -> dict[str, int]:
        return {
            token.removeprefix(PIECE_PREFIX): token_id
            for token_id, token in enumerate(self.tokens, RESERVED_COUNT)
            if token.startswith(PIECE_PREFIX)
        }


class SubwordVocabulary(_Vocabulary):
    """Byte-level BPE, which encodes and decodes any text losslessly."""

    kind: Literal["subword"] = "subword"
    tokens: tuple[str, ...]
    merges: tuple[tuple[str, str], ...]

    @classmethod
    def learn(cls, captions: Sequence[str], size: int, min_count: int) -> SubwordVocabulary:
        from tokenizers import pre_tokenizers, trainers

        tokenizer = _build_bpe_tokenizer((), ())
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=min_count,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(captions, trainer)
        model = json.loads(tokenizer.to_str())["model"]
        return cls(
            tokens=tuple(sorted(model["vocab"], key=model["vocab"].get)), merges=model["merges"]
        )

    @property
    def size(self) -> int:
        return RESERVED_COUNT + len(self.tokens)

    def encode(self, text: str) -> list[int]:
        return [i + RESERVED_COUNT for i in self._tokenizer.encode(text).ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([i - RESERVED_COUNT for i in ids if i >= RESERVED_COUNT])

    def decode_word_spans(self, ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Return the words to display, each with its slice of `ids`."""
        return find_subword_spans(ids, self.decode)

    def list_token_bytes(self) -> list[str]:
        """Return the UTF-8 bytes that each token appends to a text, decoded as Latin-1."""
        # Byte-level BPE maps unprintable bytes to consecutive code points from 256.
        unprintable = [*range(33), *range(127, 161), 173]
        return [token.translate(dict(enumerate(unprintable, 256))) for token in self.tokens]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return _build_bpe_tokenizer(self.tokens, self.merges)


Vocabulary = WordVocabulary | SubwordVocabulary


def split_runs(word: str) -> list[str]:
    """Split into letter runs, digit runs and single symbols. The first has a leading space."""
    return _RUN.findall(f" {word}")


def _is_continuation(token: str) -> bool:
    return token.startswith(PIECE_PREFIX) and not token.startswith(f"{PIECE_PREFIX} ")


def find_subword_spans(
    ids: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> list[tuple[str, slice]]:
    """Group subword `ids` into words, and return each word with its slice of `ids`.

    A word starts at a space, or after each complete character of a script without word spacing.
    """
    starts = [0]
    for i in range(1, len(ids)):
        current_word = decode(ids[starts[-1] : i])
        starts_with_space = decode(ids[i : i + 1]).startswith(" ")
        if not current_word.endswith(_REPLACEMENT_CHARACTER) and (
            starts_with_space or regex.match(UNSPACED_SCRIPTS, current_word[-1:])
        ):
            starts.append(i)
    spans = map(slice, starts, [*starts[1:], len(ids)], strict=True)
    return [(decode(ids[span]).strip(), span) for span in spans]


def _build_bpe_tokenizer(tokens: Sequence[str], merges: Sequence[tuple[str, str]]) -> Tokenizer:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
