"""A preprocessed dataset and its file.

The file is JSON Lines: a header line, a vocabulary line and one line per record.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import Field, TypeAdapter

from capcli.config.options import FrozenModel
from capcli.config.recipe import Recipe
from capcli.config.task import CAPTIONS, QUESTIONS, Task
from capcli.dataset.records import SPLITS, UNLABELLED, Record, View
from capcli.errors import CapcliError, DamagedFileError, UsageError
from capcli.progress import Reporter
from capcli.text.vocabulary import Vocabulary
from capcli.workspace.files import check_format_version, write_atomically

FORMAT_VERSION = 2


class DatasetHeader(FrozenModel):
    """The first line of a dataset file, which suffices for `info` and the training defaults."""

    format_version: int = FORMAT_VERSION
    fingerprint: str  # hash of the content that runs depend on; excludes image paths and recipes
    checksum: str  # of the lines after this one
    images: dict[str, int]
    captions: dict[str, int]
    questions: dict[str, int] = Field(default_factory=dict)  # if set, `captions` counts answers
    cases: dict[str, int] = Field(default_factory=dict)  # set only if a case has several views
    tokenizer: str
    vocabulary: int
    recipes: tuple[Recipe, ...]  # the default comes first
    official: bool = False  # whether its splits are a public benchmark's
    settings: dict[str, str | int] = Field(default_factory=dict)  # kept for the next `preprocess`

    @property
    def task(self) -> Task:
        return QUESTIONS if self.questions else CAPTIONS

    @property
    def training_case_count(self) -> int:
        return (self.cases or self.images)["train"]

    @classmethod
    def read(cls, path: Path) -> DatasetHeader:
        with _open_dataset_file(path) as (header, _):
            return header


@dataclass(frozen=True)
class Dataset:
    """Records with their splits and keys, and the vocabulary of the training split."""

    name: str
    header: DatasetHeader
    vocabulary: Vocabulary
    records: list[Record]

    @classmethod
    def create(
        cls,
        name: str,
        records: list[Record],
        vocabulary: Vocabulary,
        recipes: tuple[Recipe, ...] = (),
        task: Task = CAPTIONS,
        official: bool = False,
        settings: dict[str, str | int] | None = None,
    ) -> Dataset:
        content = [
            vocabulary.describe_ids(),
            [(r.id, r.key, r.split, r.captions, *_serialize_question(r).values()) for r in records],
        ]
        used_splits = {record.split for record in records}
        splits = (*SPLITS, UNLABELLED) if UNLABELLED in used_splits else SPLITS
        record_counts = {split: sum(r.split == split for r in records) for split in splits}
        cases = {split: {r.paths for r in records if r.split == split} for split in splits}
        has_multi_view_cases = any(len(record.views) > 1 for record in records)
        header = DatasetHeader(
            fingerprint=_compute_digest(json.dumps(content).encode()),
            checksum="",
            images={
                split: len({path for paths in split_cases for path in paths})
                for split, split_cases in cases.items()
            },
            cases={split: len(split_cases) for split, split_cases in cases.items()}
            if has_multi_view_cases
            else {},
            questions=record_counts if task is QUESTIONS else {},
            captions={
                split: sum(len(r.captions) for r in records if r.split == split) for split in SPLITS
            },
            tokenizer=vocabulary.kind,
            vocabulary=vocabulary.size,
            recipes=recipes,
            official=official,
            settings=settings or {},
        )
        return cls(name, header, vocabulary, records)

    @classmethod
    def load(cls, path: Path) -> Dataset:
        with _open_dataset_file(path) as (header, file):
            body = file.read()
            if _compute_digest(body) != header.checksum:
                raise ValueError("its checksum does not match")
            vocabulary_line, *lines = body.splitlines()
            records = [
                Record(
                    row["id"],
                    tuple(map(_read_view, row.get("views") or [row])),
                    row["split"],
                    tuple(row["captions"]),
                    group=row.get("group"),
                    question=row.get("question", ""),
                    choices=tuple(row.get("choices", ())),
                    other_ids=tuple(row.get("other_ids", ())),
                    fields=tuple(row.get("fields", {}).items()),
                )
                for row in map(json.loads, lines)
            ]
            vocabulary: Vocabulary = TypeAdapter(Vocabulary).validate_json(vocabulary_line)
            return cls(path.parent.name, header, vocabulary, records)

    def save(self, path: Path) -> None:
        rows = (
            {"id": r.id, "split": r.split, "captions": r.captions}
            | _serialize_views(r.views)
            | ({} if r.group is None else {"group": r.group})
            | ({"other_ids": r.other_ids} if r.other_ids else {})
            | ({"fields": dict(r.fields)} if r.fields else {})
            | _serialize_question(r)
            for r in self.records
        )
        body = "".join(
            f"{line}\n" for line in (self.vocabulary.model_dump_json(), *map(json.dumps, rows))
        )
        header = self.header.model_copy(update={"checksum": _compute_digest(body.encode())})
        write_atomically(path, f"{header.model_dump_json()}\n{body}")

    def with_recipes(self, *recipes: Recipe) -> Dataset:
        """Return a copy with `recipes` appended to the existing ones, skipping duplicate names."""
        recipes_by_name: dict[str, Recipe] = {}
        for recipe in (*self.header.recipes, *recipes):
            recipes_by_name.setdefault(recipe.name, recipe)
        header = self.header.model_copy(update={"recipes": tuple(recipes_by_name.values())})
        return Dataset(self.name, header, self.vocabulary, self.records)

    def get_split(self, name: str) -> list[Record]:
        return [record for record in self.records if record.split == name]

    def resolve_evaluation_split(
        self, split: str | None, writes_results: bool, reporter: Reporter
    ) -> str:
        """Validate `split`, or choose the default if it is None.

        A split with no captions is allowed only if `writes_results` is true.
        """
        images, captions = self.header.images, self.header.captions
        if split is None:
            counts = images if writes_results else captions
            candidates = [name for name in ("test", UNLABELLED, "val") if counts.get(name)]
            if not candidates:
                candidates = [UNLABELLED if UNLABELLED in images else "test"]
            elif candidates[0] != "test":
                reporter.note(
                    f"{self.name} has no test captions, so its {candidates[0]} split is used."
                )
            split = candidates[0]
        if not images.get(split):
            available_splits = ", ".join(name for name, count in images.items() if count)
            raise CapcliError(
                f"{self.name} has no {split} images. Choose a --split from {available_splits}."
            )
        if not captions.get(split) and not writes_results:
            raise UsageError(
                f"The {split} split has no captions to score. Add --output to caption it."
            )
        return split


def is_dataset_file(path: Path) -> bool:
    """Return whether `path` starts like a capcli dataset file, even a damaged one."""
    with path.open("rb") as file:
        return b'{"format_version"'.startswith(file.read(17).rstrip(b"\0"))


@contextmanager
def _open_dataset_file(path: Path) -> Iterator[tuple[DatasetHeader, BinaryIO]]:
    with path.open("rb") as file:
        try:
            fields = json.loads(file.readline())
            check_format_version(path, fields["format_version"], FORMAT_VERSION)
            yield DatasetHeader.model_validate(fields), file
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"The dataset file {path} is damaged. Run `capcli preprocess` again to repair it."
            ) from error


def _read_view(fields: dict[str, Any]) -> View:
    phash = bytes.fromhex(fields.get("phash", ""))
    eight_bit, patient_hash = fields.get("eight_bit", False), fields.get("patient_hash", "")
    return View(Path(fields["image"]), fields["key"], phash, eight_bit, patient_hash)


def _serialize_views(views: Sequence[View]) -> dict[str, Any]:
    if len(views) > 1:
        return {"views": [_serialize_views([view]) for view in views]}
    ((path, key, phash, eight_bit, patient_hash),) = views
    fields = {"image": str(path), "key": key, "phash": phash.hex(), "eight_bit": eight_bit}
    return fields | ({"patient_hash": patient_hash} if patient_hash else {})


def _serialize_question(record: Record) -> dict[str, object]:
    return {"question": record.question, "choices": record.choices} if record.question else {}


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
