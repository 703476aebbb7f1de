"""Whether a column identifies an entity, such as a patient, or a category."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

_ID_TOKENS = re.compile("id|uid|uuid|guid|barcode|identifier|[a-z]id|mrn")
_NUMBER_TOKENS = re.compile("no|nr|num|number|code|key|idx|index")
_ENTITY_TOKENS = re.compile("patient|subject|donor|case|study|sample|specimen|slide|scan|submitter")
_CATEGORY_TOKENS = re.compile(
    "(age|sex|gender|race|grade|stage|tnm|score|rating|organ|tissue|site|region|stain|modality|"
    "diagnosis|disease|icd|snomed|morphology|label|class|classes|category|type|tag|topic|template|"
    "species|synset|annotator|rater|reader|reviewer|author|worker|user|doctor|physician|"
    "radiologist|pathologist|hospital|center|centre|institution|project|cohort|scanner|device|"
    "camera|model|version|license|language|fold|batch|shard|date|time|year|month|day|width|height|"
    "size|byte|length|count|view|frame|slice|page)(s|id)?|wnid"
)
_DATE = re.compile(
    r"(\d{1,4}[-./]\d\d?[-./]\d{1,4}|(19|20)\d\d-?[01]\d(-?[0-3]\d)?)([ t]\d\d?:.*)?|\d\d?:\d\d.*"
)
_MEASUREMENT = re.compile(r"[-+<>]?\d+([.,/]\d+| ?[x×] ?\d+)(e-?\d+)? ?\D{0,6}")
_NUMBER = re.compile(r"[-+]?\d{1,4} ?\D{0,5}")
_NUMBERED_CATEGORY = re.compile(rf"(.*/)?(?:{_CATEGORY_TOKENS.pattern})[-_ ]?\d+")  # site_003
_SERIAL = re.compile(r"\d{3}|[0-9a-f]{8}")

_SAMPLE_SIZE = 500
_MIN_AGREEMENT = 0.5
_MIN_STRONG_AGREEMENT = 0.8
_MIN_VALUE_COUNT = 5
_MIN_SMALL_GROUP_COUNT = 20
_MAX_SMALL_GROUP_SIZE = 5
_MAX_CASE_SIZE = 20


class ValueFormat(Enum):
    """The syntax of a column's values."""

    SERIAL = auto()  # TCGA-21-1076, 10000032, a UUID
    CODE = auto()  # P7, but also G2 or T1a
    NUMBER = auto()  # 17, which may also be an age
    WORD = auto()  # Kim, but also lung
    OTHER = auto()  # dates, measurements, numbered categories, URLs and sentences


@dataclass(frozen=True)
class ColumnProfile:
    """A column's value for each image, with the data that its rows may have in common."""

    name: str
    values: Mapping[int, str]  # by image index, without empty cells
    texts: Sequence[Hashable]  # by image index; falsy for an unlabeled image
    directories: Sequence[str]  # by image index

    @cached_property
    def distinct_values(self) -> list[str]:
        return list(dict.fromkeys(self.values.values()))

    @cached_property
    def value_format(self) -> ValueFormat:
        return detect_format(self.distinct_values)

    @cached_property
    def text_agreement(self) -> float:
        return _compute_agreement(self.values, self.texts)

    @property
    def value_count(self) -> int:
        return len(self.distinct_values)

    @property
    def mean_group_size(self) -> float:
        return len(self.values) / self.value_count

    @property
    def has_identifier_name(self) -> bool:
        return has_identifier_name(self.name)

    @property
    def has_identifier_syntax(self) -> bool:
        """Whether its name or its values look like an identifier, regardless of other columns."""
        return self.has_identifier_name or self.value_format is ValueFormat.SERIAL

    @property
    def has_small_groups(self) -> bool:
        return (
            self.value_count >= _MIN_SMALL_GROUP_COUNT
            and self.mean_group_size <= _MAX_SMALL_GROUP_SIZE
        )

    @property
    def has_high_cardinality(self) -> bool:
        """Whether it has more groups than images per group. A category has the opposite."""
        return self.value_count >= max(_MIN_VALUE_COUNT, min(self.mean_group_size, 50))

    @property
    def determines_text(self) -> bool:
        return self.has_high_cardinality and self.text_agreement >= _MIN_STRONG_AGREEMENT


def find_identifier_evidence(column: ColumnProfile) -> str | None:
    """Return the reason to group by the column, or None if it is not an identifier."""
    if column.value_format is ValueFormat.OTHER or not 2 < column.value_count < len(column.values):
        return None
    if column.value_format is ValueFormat.WORD and not column.has_identifier_syntax:
        is_identifier = column.has_small_groups and column.determines_text
        return "rows with one value share their text" if is_identifier else None
    if column.has_identifier_syntax or column.has_high_cardinality:
        if column.text_agreement >= _MIN_AGREEMENT:
            return "rows with one value share their text"
        if _compute_agreement(column.values, column.directories) >= _MIN_AGREEMENT:
            return "rows with one value share a directory"
    if column.has_identifier_syntax and column.has_high_cardinality:
        return "it contains repeated identifiers"
    if column.has_small_groups and (
        column.value_format is ValueFormat.CODE or _is_enumeration(column.distinct_values)
    ):
        return "it contains repeated identifiers"
    return None


def is_case_prefix(column: ColumnProfile) -> bool:
    """Return whether each path prefix in `column` identifies one case, and not one class."""
    return (
        column.mean_group_size <= _MAX_CASE_SIZE
        and (column.value_format is not ValueFormat.WORD or column.has_small_groups)
        and column.determines_text
    )


def has_identifier_name(name: str) -> bool:
    """Return whether `name` ends like `sample_id`, `bcr_barcode`, `pid` or `donor_no`."""
    *qualifiers, last = _tokenize_name(name) or [""]
    if _NUMBER_TOKENS.fullmatch(last):
        return any(map(_ENTITY_TOKENS.fullmatch, qualifiers))
    return bool(_ID_TOKENS.fullmatch(last) or _ENTITY_TOKENS.fullmatch(last.removesuffix("id")))


def has_category_name(name: str) -> bool:
    """Return whether `name` is like `patient_age` or `site_id`, but not `tissue_sample_id`."""
    tokens = [
        token
        for token in _tokenize_name(name)
        if not (_ID_TOKENS.fullmatch(token) or _NUMBER_TOKENS.fullmatch(token))
    ]
    if tokens and _ENTITY_TOKENS.fullmatch(tokens[-1]) and "at" not in tokens:
        return False
    return any(map(_CATEGORY_TOKENS.fullmatch, tokens))


def detect_format(values: Sequence[str]) -> ValueFormat:
    """Return the most frequent format in a sample of the case-folded `values`."""
    counts = Counter(map(_detect_value_format, values[:: len(values) // _SAMPLE_SIZE + 1]))
    return max(ValueFormat, key=counts.__getitem__)


def _detect_value_format(value: str) -> ValueFormat:
    is_text = len(value) > 100 or value.count(" ") > 2 or "://" in value
    if is_text or _DATE.fullmatch(value) or _MEASUREMENT.fullmatch(value):
        return ValueFormat.OTHER
    if _NUMBERED_CATEGORY.fullmatch(value):
        return ValueFormat.OTHER
    if _NUMBER.fullmatch(value) and not value.startswith("00"):
        return ValueFormat.NUMBER
    if _SERIAL.search(value):
        return ValueFormat.SERIAL
    return ValueFormat.CODE if any(map(str.isdigit, value)) else ValueFormat.WORD


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _is_enumeration(values: Collection[str]) -> bool:
    """Return whether the values are the integers from 0 or 1 upwards, with few gaps."""
    if not all(value.isdecimal() for value in values):
        return False
    numbers = list(map(int, values))
    return min(numbers) <= 1 and max(numbers) <= 1.1 * len(numbers)


def _compute_agreement(values: Mapping[int, str], attributes: Sequence[Hashable]) -> float:
    """Return the probability that two images with one value have one attribute, above chance.

    It is scaled like Cohen's kappa, so templated texts that repeat by chance give about 0.
    """
    pairs = Counter((value, attributes[i]) for i, value in values.items() if attributes[i])
    group_sizes: Counter[str] = Counter()
    frequencies: Counter[Hashable] = Counter()
    for (value, attribute), count in pairs.items():
        group_sizes[value] += count
        frequencies[attribute] += count
    grouped_count = sum(size for size in group_sizes.values() if size > 1)
    if not grouped_count or len(frequencies) < 2:
        return 0.0
    matches = sum(
        n * (n - 1) / (group_sizes[value] - 1) for (value, _), n in pairs.items() if n > 1
    )
    total = frequencies.total()
    chance = sum(n * (n - 1) for n in frequencies.values()) / (total * (total - 1))
    return (matches / grouped_count - chance) / (1 - chance)
