"""Inference of a split from a name, with the keywords of Hugging Face's `datasets` library."""

import re
from functools import lru_cache

from capcli.annotations.schema.cell_parsing import SPLIT_NAMES

_SPLIT_BY_WORD = SPLIT_NAMES | {"eval": "test", "evaluation": "test"}
_SPLIT_BY_WORD |= {
    f"{word}{suffix}": split for word, split in _SPLIT_BY_WORD.items() for suffix in ("set", "data")
}


def infer_directory_split(parts: tuple[str, ...]) -> str | None:
    return infer_split(find_split_directory(parts))


@lru_cache(maxsize=4096)
def find_split_directory(parts: tuple[str, ...]) -> str | None:
    """Return the outermost part that is a split keyword, or else the outermost containing one."""
    candidates = [part for part in parts if infer_split(part)]
    return min(candidates, key=lambda part: part.lower() not in _SPLIT_BY_WORD, default=None)


def infer_split(name: str | None) -> str | None:
    words = re.split(r"[-._ 0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name or "").lower())
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None
