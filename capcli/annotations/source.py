"""An annotation source with its reader options, and loading of its files as text or JSON."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SkipValidation

from capcli.annotations.formats.text_encoding import decode_bytes
from capcli.config.general import ReporterOptions
from capcli.config.preprocessing import CaptionColumnOptions, ReaderOptions
from capcli.dataset.records import Skipped
from capcli.errors import CapcliError, UsageError, format_flag, summarize_error
from capcli.limits import MAX_ANNOTATION_BYTES, MAX_ANNOTATION_VALUES

NOT_USED = "not used"
DISABLED = "none"  # the value of --group-by or --case-column that turns the role off

_TEXT_ROLES = {
    "captions": "caption",
    "sources": "caption",  # inputs to caption; texts are used only to merge rows into cases
    "questions": "answer",
    "answers": "prediction",  # predicted by another system
    "references": "reference",
    "predictions": "prediction",
}


class QuestionDataError(CapcliError):
    """A file that was expected to contain captions contains questions and answers."""


class Source(ReaderOptions, ReporterOptions):
    """The annotation paths to read and the options for reading them.

    Readers record their findings in the mutable fields `skipped`, `columns`, `inferred_groups` and
    `embedded`.
    """

    path: Path
    additional_paths: tuple[Path, ...] = ()  # the paths after the first
    content_type: Literal[
        "captions", "questions", "references", "predictions", "sources", "answers"
    ] = "captions"
    available_options: frozenset[str] | None = None  # the options that errors may advise; None: all
    reserved_columns: tuple[str, ...] = ()  # excluded from column inference
    skipped: SkipValidation[list[Skipped]] = Field(default_factory=list)
    columns: SkipValidation[dict[str, list[str]]] = Field(default_factory=dict)  # by role
    inferred_groups: SkipValidation[list[str]] = Field(default_factory=list)  # column names
    embedded: SkipValidation[dict[object, str]] = Field(default_factory=dict)  # images by content

    def copy_with(self, **fields: Any) -> Source:
        """Return a shallow copy with `fields` replaced. It shares the other mutable fields."""
        return self.model_copy(update=fields)

    def get_image_directory(self) -> Path:
        return self.directory if self.images is None else Path(self.images)

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path, *self.additional_paths

    @property
    def directory(self) -> Path:
        """The deepest directory that contains all of `paths`."""
        directories = [path if path.is_dir() else path.parent for path in self.paths]
        if len(set(directories)) == 1:
            return directories[0]
        return Path(os.path.commonpath(list(map(os.path.abspath, directories))))

    @property
    def has_questions(self) -> bool:
        return self.content_type in ("questions", "answers")

    @property
    def may_pair_by_position(self) -> bool:
        """Whether the rows are only scored, and so do not need image names."""
        return self.content_type in ("predictions", "references")

    @property
    def text_role(self) -> str:
        return _TEXT_ROLES[self.content_type]

    @property
    def roles(self) -> list[str]:
        """The column roles that apply to `content_type`."""
        if self.content_type == "questions":
            return ["image", "question", "answer", "choice", "id", "split", "group", "case"]
        if self.content_type == "answers":
            return ["image", "question", "prediction", "id"]
        roles = ["image", self.text_role, "id", "split"]
        return roles if self.content_type == "predictions" else [*roles, "group", "case"]

    def get_explicit_column(self, role: str) -> str | None:
        return None if self.is_disabled(role) else getattr(self, _get_option_name(role))

    def is_disabled(self, role: str) -> bool:
        value = getattr(self, _get_option_name(role)) or ""
        return role in ("group", "case") and value.casefold() == DISABLED

    def accepts_option(self, option: str) -> bool:
        """Return whether the running command passes the field `option` to this source."""
        if self.content_type == "sources" and option in CaptionColumnOptions.model_fields:
            return False
        return self.available_options is None or option in self.available_options

    def accepts_column(self, role: str) -> bool:
        return self.accepts_option(_get_option_name(role))

    def get_advice(self, option: str, advice: str, fallback: str = "") -> str:
        """Return `advice` if the running command accepts `option`, or else `fallback`."""
        return advice if self.accepts_option(option) else fallback

    def get_column_advice(self, role: str, column: str | None = None) -> str:
        """Return a sentence on how to select the column of `role`, or the named `column`."""
        if self.accepts_column(role):
            return f"Select it with {self.get_column_flag(role)}" + (
                f" {column!r}." if column else "."
            )
        return f"Rename {repr(column) if column else 'that column'} to {role!r}."

    def get_column_flag(self, role: str) -> str:
        return (
            "--prediction-column" if role == "prediction" else format_flag(_get_option_name(role))
        )

    def reject_column_options(self, source_description: str) -> None:
        """Raise `UsageError` if a column option is set for a source that has no columns."""
        for role in self.roles:
            if self.get_explicit_column(role):
                raise UsageError(
                    f"{self.get_column_flag(role)} needs a table, but the source is "
                    f"{source_description}."
                )

    def read_text(self, path: Path) -> str:
        check_is_file(path)
        if path.stat().st_size > MAX_ANNOTATION_BYTES:
            raise build_size_limit_error(
                path, f"is larger than {MAX_ANNOTATION_BYTES // 2**20} MiB"
            )
        data = path.read_bytes()
        if sum(map(data.count, b",\t;\n[{")) > MAX_ANNOTATION_VALUES:
            raise build_size_limit_error(
                path, f"contains more than {MAX_ANNOTATION_VALUES:,} values"
            )
        return self.decode_text(data, path)

    def decode_text(self, data: bytes, path: Path) -> str:
        advice = self.get_advice(
            "encoding", "specify its encoding with --encoding, such as cp949", "save it as UTF-8"
        )
        try:
            text, encoding = decode_bytes(data, self.encoding)
        except UnicodeError as error:
            raise CapcliError(
                f"{path} cannot be decoded ({summarize_error(error)[:-1]}). "
                f"If it is text, {advice}."
            ) from error
        if not self.encoding and not encoding.startswith("utf"):
            index = match.start() if (match := re.search(r"[^\x00-\x7f]", text)) else 0
            excerpt = text[max(0, index - 10) : index + 20]
            self.reporter.note(
                f"Reading {path} as {encoding}, which gives {excerpt!r}. "
                f"If that is wrong, {advice}."
            )
        return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")

    def read_json(self, path: Path) -> Any:
        values = parse_json(self.read_text(path), path)
        if len(values) != 1:
            raise CapcliError(f"{path} contains {len(values)} JSON values; expected one.")
        return values[0][1]


def check_is_file(path: Path) -> None:
    if not path.is_file():
        raise CapcliError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")


def parse_json(text: str, path: Path) -> list[tuple[int, Any]]:
    """Parse JSON or JSON Lines text into (first line number, value) pairs."""
    decoder, whitespace = (
        json.JSONDecoder(strict=False, object_pairs_hook=_build_unique_key_dict),
        re.compile(r"[\s\ufeff]*"),
    )
    values, start, end, line = [], 0, 0, 1
    while (match := whitespace.match(text, end)) and match.end() < len(text):
        line += text.count("\n", start, match.end())
        start = match.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise CapcliError(
                f"{path}, line {error.lineno}: invalid JSON ({error.msg})."
            ) from error
        except ValueError as error:
            raise CapcliError(f"{path}, line {line}: invalid JSON ({error}).") from error
        values.append((line, value))
    return values


def _get_option_name(role: str) -> str:
    option_by_role = {
        "group": "group_by",
        "reference": "caption_column",
        "prediction": "caption_column",
    }
    return option_by_role.get(role, f"{role}_column")


def _build_unique_key_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, rejecting conflicting duplicate keys. `json` would keep only the last value."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise ValueError(f"the key {name!r} occurs twice; put its values in one list")
    return fields


def build_size_limit_error(path: Path, violation: str) -> CapcliError:
    return CapcliError(
        f"{path} {violation}, the limit for annotations. Remove unused fields or rows."
    )
