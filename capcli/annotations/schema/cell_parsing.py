"""Parsing of one table cell or JSON field as captions, file names, an id or a split."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from capcli.dataset.records import ImageId, clean_text, is_missing
from capcli.errors import CapcliError
from capcli.limits import MAX_CAPTION_CHARACTERS
from capcli.media.archive import EmbeddedPath
from capcli.media.views import SOURCE_SUFFIXES, is_source_name

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# The start of a list or object of strings, as serialized by Python, NumPy, JSON, R or PostgreSQL.
_STRUCTURE_PREFIX = re.compile(
    r"""(?:(?:array\(|c\(|[\[({])\s*)+(?:np\.str_\()?[bu]?['"]|\[\s*\]$"""
)
_STRING_LITERAL = re.compile(r"""[bu]?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", re.S)
_STRUCTURE_SYNTAX = re.compile(
    r"array|np\.str_|dtype=\w*|\b(?:c|None|null|nan|NaN|NULL|NA)\b|[\s,()\[\]{}]"
)
SOURCE_SUFFIX_PATTERN = f"(?i:{'|'.join(map(re.escape, SOURCE_SUFFIXES))})"
_QUESTION_MARK = re.compile(r"\w\W?[?？؟](?!\w+=)")  # not the query of a URL
_FILE_NAME_SEPARATOR = re.compile(rf"({SOURCE_SUFFIX_PATTERN})(?:\s*[,;|\n]\s*| +(?=\w\S*\.))")


def deserialize_cell(value: Any, location: str) -> Any:
    """Parse a list or object that was serialized as text. Return any other value unchanged."""
    if not (isinstance(value, str) and _STRUCTURE_PREFIX.match(text := value.strip())):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    residue = _STRUCTURE_SYNTAX.sub("", _STRING_LITERAL.sub("", text))
    is_closed = text.endswith(("]", ")", "}"))
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if is_closed and not residue:  # parse each string, since NumPy writes no commas
            strings = (
                ast.literal_eval(literal.replace("\n", " "))
                for literal in _STRING_LITERAL.findall(text)
            )
            return [string.decode() if isinstance(string, bytes) else string for string in strings]
        if is_closed:
            parsed = ast.literal_eval(re.sub(r"\}\s+\{", "}, {", text))
            if isinstance(parsed, dict) or ("..." not in residue and isinstance(parsed, list)):
                return parsed
    if re.match(r"""[\[({]+(['"]).*?\1[\])}]+\s*[^\s,]""", text) or text[0] == "(":
        return value  # a sentence that opens with a quotation in brackets
    raise CapcliError(
        f"{location}: {text[:60]!r} looks like a truncated or malformed list. "
        "Save it as JSON, or put each text in a separate row."
    )


def parse_captions(value: Any, location: str) -> tuple[str, ...]:
    """Return the captions in a string, a list of strings, or objects with a text field."""
    value = deserialize_cell(value, location)
    if isinstance(value, list | tuple):
        return tuple(text for item in value for text in parse_captions(item, location))
    if isinstance(value, dict):
        key = next((key for key in ("raw", "caption", "text", "answer") if key in value), None)
        if key is None:
            raise CapcliError(
                f"{location}: a caption is an object with no `raw`, `caption` or `text`."
            )
        return parse_captions(value[key], location)
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise CapcliError(
            f"{location}: a caption has {len(text):,} characters, and the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}. Shorten it, or look for a missing quote."
        )
    return (text,) if (text := clean_text(text)) else ()


def parse_scalar(value: Any, location: str) -> ImageId | None:
    """Return a name or id as an integer or a string, or None if the cell is empty."""
    if isinstance(value, list | dict):
        raise CapcliError(
            f"{location}: found {str(value)[:60]} where one name or number is expected."
        )
    if value is None or value != value:
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    text = str(value).strip(" \t\n\xa0\u200b\ufeff")
    return None if not text or is_missing(text) else text


def format_cell(value: Any) -> str:
    """Return the display text of a cell, or an empty string for a missing value."""
    if value is None or value != value:
        return ""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return "" if is_missing(text := clean_text(text)) else text


def parse_file_names(value: Any, location: str) -> list[str]:
    """Return the file names in a cell: one name, or a list in any common notation."""
    if isinstance(value, EmbeddedPath):
        return [value]
    value = deserialize_cell(value, location)
    if isinstance(value, dict) and "path" in value:  # a Hugging Face image without its bytes
        value = value["path"]
    if isinstance(value, list):
        return [name for item in value for name in parse_file_names(item, location)]
    if (name := parse_scalar(value, location)) is None:
        return []
    if isinstance(name, str) and name.count(".") > 1:
        unbracketed = name[1:-1] if name[0] + name[-1] in ("[]", "{}") else name
        names = _FILE_NAME_SEPARATOR.sub("\\1\0", unbracketed).rstrip("\0").split("\0")
        if len(names) > 1 and all(map(is_source_name, names)):
            return names
    return [str(name)]


def are_questions(texts: Collection[str]) -> bool:
    """Return whether most of the texts contain a question mark after a word."""
    return 2 * sum(bool(_QUESTION_MARK.search(text)) for text in texts) > len(texts)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://", "ftp://", "s3://", "gs://"))


def normalize_id(value: ImageId) -> str:
    """Return the canonical string of an id, which is the same for 7, "7" and "7.0"."""
    # File names may contain bytes that are not valid UTF-8.
    text = clean_text(str(value).encode(errors="backslashreplace").decode())
    return text.split(".")[0] if re.fullmatch(r"\d+\.0+", text) else text


def parse_split(value: Any, location: str) -> str | None:
    name = parse_scalar(value, location)
    if name is None:
        return None
    spelling = unicodedata.normalize("NFKC", str(name)).lower().rstrip(".")
    if spelling not in SPLIT_NAMES:
        raise CapcliError(
            f"{location}: unknown split {name!r}. Write train, val or test, or rename the column."
        )
    return SPLIT_NAMES[spelling]
