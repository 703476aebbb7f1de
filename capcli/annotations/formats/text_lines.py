"""Files with no header or quoting. Each line has a name, an optional number and a text.

A CSV parser would merge the rows that follow an unbalanced quote.
"""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from capcli.annotations.rows import Row
from capcli.annotations.schema.cell_parsing import SOURCE_SUFFIX_PATTERN, parse_captions
from capcli.annotations.source import Source
from capcli.errors import CapcliError, format_truncated_list

_FLICKR30K_HEADER = re.compile(r"\s*image_name *\| *comment_number *\| *comment *\n")
_FLICKR30K_LINE = re.compile(r"([^|]+)\| *\d+ *\|?(.*)")  # one of Flickr30k's rows lacks a pipe
_CAPTION_NUMBER = r"(?:#[A-Za-z-]+)?#\d+"  # optionally preceded by a language tag
_NAMED_LINES = (
    re.compile(rf"(\S[^\t]*?){_CAPTION_NUMBER}\t(.*)"),
    re.compile(rf"([^\s,;|]+?){_CAPTION_NUMBER}(?: +(.*))?"),
    re.compile(rf"([^,\t;|]+?{SOURCE_SUFFIX_PATTERN})(?: +([^,\t;| ].*)| *)"),
)
# An id has a digit or an underscore, and more than one word follows it.
_ID_LINE = re.compile(r"([^\s,;|]*[\d_][^\s,;|]*)(?:\s+(\S+ .*|.*[^\x00-\u024f].*)|\s*)")
_ROW_START = re.compile(rf"[^\t]*\t|\S+{SOURCE_SUFFIX_PATTERN}")
_SAMPLE_LINE_COUNT = 200


def parse_named_lines(text: str, path: Path, source: Source) -> list[Row] | None:
    """Parse lines that start with an image name. Return None if `text` has another format."""
    if header := _FLICKR30K_HEADER.match(text):
        return _parse_lines(
            "\n" * header[0].count("\n") + text[header.end() :], _FLICKR30K_LINE, path, source
        )
    pattern = next(
        (candidate for candidate in _NAMED_LINES if _matches_most_lines(text, candidate)), None
    )
    return _parse_lines(text, pattern, path, source) if pattern else None


def parse_id_lines(text: str, path: Path, source: Source) -> list[Row] | None:
    """Parse lines that start with an id, in a file with no header. Return None if too few do."""
    return (
        _parse_lines(text, _ID_LINE, path, source) if _matches_most_lines(text, _ID_LINE) else None
    )


def _matches_most_lines(text: str, pattern: re.Pattern[str]) -> bool:
    lines = [
        line[:1000]
        for line in text.lstrip().split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT]
        if line.strip()
    ]
    matches = list(map(pattern.fullmatch, lines))
    return bool(matches and matches[0]) and 2 * sum(map(bool, matches)) >= len(matches)


def _parse_lines(text: str, pattern: re.Pattern[str], path: Path, source: Source) -> list[Row]:
    source.reject_column_options("a file with no header")
    entries: list[tuple[str, str, list[str]]] = []  # (location, name, text lines)
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := pattern.fullmatch(line):
            entries.append((f"{path}, line {line_number}", match[1].strip(), [match[2] or ""]))
        elif line.strip() and (not entries or _ROW_START.match(line)):
            raise CapcliError(
                f"{path}, line {line_number}: expected a name and a caption, as on the other lines."
            )
        elif line.strip():
            entries[-1][2].append(line)
    word_counts: Counter[str] = Counter()
    if wrapped_entries := [(location, lines) for location, _, lines in entries if len(lines) > 1]:
        word_counts.update(re.findall(r"\w+", text.lower()))
        descriptions = [
            f"{location} as {_join_wrapped_lines(lines, word_counts)[:80]!r}"
            for location, lines in wrapped_entries
        ]
        source.reporter.note(
            "Joined lines with no name to the previous line: "
            f"{format_truncated_list(descriptions, 3)}."
        )
    return [
        Row(
            location,
            name,
            None,
            parse_captions(_join_wrapped_lines(text_lines, word_counts), location),
        )
        for location, name, text_lines in entries
    ]


def _join_wrapped_lines(lines: list[str], word_counts: Counter[str]) -> str:
    """Join `lines`, using the file's `word_counts` to detect line breaks inside a word."""
    parts = lines[:1]
    for previous_line, line in pairwise(lines):
        left, right = re.split(r"\W", previous_line.lower())[-1], re.split(r"\W", line.lower())[0]
        is_word = bool(word_counts[left + right]) or word_counts[left] + word_counts[right] <= 2
        parts += ["" if left and right and line[0].islower() and is_word else " ", line]
    return "".join(parts)
