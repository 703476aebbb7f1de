"""The input and result types of inference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from capcli.dataset.records import Record
from capcli.errors import ImageError
from capcli.features.provider import ImageLike
from capcli.media.attention import Attention
from capcli.media.in_memory import RawImage

ImageInput = ImageLike | RawImage  # an image, a slide or a feature file
CaseInput = ImageInput | Sequence[ImageInput]  # or the views of one case


def is_image_collection(value: object) -> TypeGuard[Iterable[Any]]:
    """Return whether `value` holds several inputs. A string, bytes or a file is one input."""
    if isinstance(value, np.ndarray):
        return value.ndim == 4 or (value.ndim == 1 and value.dtype.kind in "OU")
    return isinstance(value, Iterable) and not isinstance(value, str | RawImage)


class Query(NamedTuple):
    """An image or case to caption, with an optional question and answer choices."""

    image: CaseInput | Record
    question: str = ""
    choices: Sequence[str] = ()

    @classmethod
    def from_record(cls, record: Record) -> Query:
        return cls(record, record.question, record.choices)


@dataclass(frozen=True)
class Caption:
    """A caption or an answer, with its log-probability under the model."""

    text: str
    log_prob: float
    attention: Attention | None = field(default=None, repr=False)
    tokens: Sequence[int] = field(default=(), repr=False)
    is_cut: bool = field(default=False, repr=False)  # truncated at the maximum length


@dataclass(frozen=True)
class Prediction:
    """The captions of one image, best first, or the error that prevented captioning."""

    image: CaseInput | Record
    captions: list[Caption]
    error: ImageError | None = None
    unfamiliar: bool | None = None  # out of distribution; None if the model has no OOD detector

    @property
    def best(self) -> Caption:
        """The top-ranked caption. Raises `error` if there is one."""
        if self.error:
            raise self.error
        return self.captions[0]

    def to_json(self) -> list[dict[str, Any]]:
        """Return each caption's JSON fields. The command and the server add the image's fields."""
        return [
            {"caption": caption.text, "log_prob": caption.log_prob, "unfamiliar": self.unfamiliar}
            for caption in self.captions
        ]
