"""The vocabulary and the chat template of a pretrained vision-language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from capcli.text.vocabulary import RESERVED_COUNT, find_subword_spans

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class ChatTemplate:
    """One exchange in the base model's ids: before_image IMAGE after_image PROMPT after_prompt."""

    before_image: Sequence[int]
    after_image: Sequence[int]
    after_prompt: Sequence[int]  # ends with the tokens that start the reply
    end_tokens: Sequence[int]  # each of these terminates the reply
    reply_prefix: str  # text before a reply's first word, such as a space


class ChatVocabulary:
    """The base model's token ids, offset by the number of reserved ids."""

    def __init__(self, tokenizer: Tokenizer, reply_prefix: str, size: int) -> None:
        self._tokenizer, self._reply_prefix, self.size = (
            tokenizer,
            reply_prefix,
            RESERVED_COUNT + size,
        )
        tokenizer.encode_special_tokens = True  # encode "<image>" in user input as plain text
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return self.encode_prompt(self._reply_prefix + text)

    def encode_prompt(self, text: str) -> list[int]:
        return [
            i + RESERVED_COUNT for i in self._tokenizer.encode(text, add_special_tokens=False).ids
        ]

    def encode_without_spelling(self, text: str) -> list[int]:
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([i - RESERVED_COUNT for i in ids if i >= RESERVED_COUNT])

    def decode_word_spans(self, ids: Sequence[int]) -> list[tuple[str, slice]]:
        """Return the words to display, each with its slice of `ids`."""
        return find_subword_spans(ids, self.decode)

    def describe_ids(self) -> dict[str, Any]:
        """Describe the id-to-token mapping. Vocabularies are compatible if the results match."""
        return {"size": self.size, "tokens": self._tokenizer.get_vocab()}
