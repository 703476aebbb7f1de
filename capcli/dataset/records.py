"""Value types shared by all layers, and text normalization."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ImageId = int | str
Fields = tuple[tuple[str, str], ...]  # (name, value) of a table's other categorical columns

VQA_ANNOTATORS = 10  # answers per question in the VQA datasets
SPLITS = ("train", "val", "test")
UNLABELLED = "unlabelled"  # the split of images with neither captions nor an explicit split
_MIN_LONG_TEXT_BYTES = 120  # bytes, unlike words, are comparable in scripts without spaces

# What pandas, R, databases and spreadsheets write for an empty cell. "None" and "Na" are words.
_MISSING_VALUES = {"NA", "N/A", "n/a", "#NA", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_MISSING_VALUES |= {
    "#REF!",
    "#VALUE!",
    "#NAME?",
    "#DIV/0!",
    "#NULL!",
    "#NUM!",
    "#NV",
    "#N/D",
    "#Н/Д",
}


@dataclass(frozen=True)
class ImageBytes:
    """The contents of an image file with no path, from a table, a pipe or a request."""

    data: bytes = field(repr=False)
    name: str


class View(NamedTuple):
    """One file of a case: an image, a slide or precomputed features."""

    path: Path
    key: str = ""  # the content hash; empty until preprocessing has read the file
    phash: bytes = b""  # the perceptual hash, nearly equal for duplicate images
    eight_bit: bool = False  # whether the image is known to have 8 bits per channel
    patient_hash: str = ""  # hash of the DICOM PatientID; empty for other files


@dataclass(frozen=True, slots=True)
class Record:
    """A case with its captions, or a question with its answers. Every reader yields these."""

    id: ImageId
    views: tuple[View, ...]  # most often one image
    split: str | None
    captions: tuple[str, ...] = ()
    group: str | None = None  # such as a patient; a random split never divides a group
    question: str = ""
    choices: tuple[str, ...] = ()
    other_ids: tuple[ImageId, ...] = ()  # ids of other table rows that refer to the same image
    fields: Fields = ()

    @property
    def image(self) -> Path:
        """The first view's path, which identifies the record in messages."""
        return self.views[0].path

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(view.path for view in self.views)

    @property
    def key(self) -> str:
        """The content key, equal for records that have the same files in the same order."""
        if len(self.views) == 1:
            return self.views[0].key
        return hashlib.sha256(" ".join(view.key for view in self.views).encode()).hexdigest()


class Skipped(NamedTuple):
    """An input that was skipped, and the reason."""

    path: str
    reason: str


def index_views_by_key(records: Iterable[Record]) -> dict[str, View]:
    return {view.key: view for record in records for view in record.views}


def has_long_texts(records: Sequence[Record]) -> bool:
    """Return whether the texts are reports (about 20 words or more), not captions or answers."""
    return compute_mean_text_bytes(records) > _MIN_LONG_TEXT_BYTES


def compute_mean_text_bytes(records: Sequence[Record]) -> float:
    sample = records[:: len(records) // 1000 + 1]
    sizes = [len(text.encode()) for r in sample if not r.question for text in r.captions]
    return sum(sizes) / max(1, len(sizes))


def is_missing(text: str) -> bool:
    return text in _MISSING_VALUES


def is_caption(text: str) -> bool:
    return any(map(str.isalnum, text)) and not is_missing(text)


def clean_text(text: str) -> str:
    """Normalize to NFC, remove invisible characters and collapse whitespace."""
    if not text.isascii():
        text = text.replace("\u200b", "").replace("\ufeff", "").encode(errors="replace").decode()
        text = unicodedata.normalize("NFC", text)
    return " ".join(text.replace("\0", "").split())
