"""Patterns of common column names for each role, and column name normalization."""

import re
from collections.abc import Iterable
from functools import lru_cache

from capcli.dataset.records import clean_text

_TEXT_SUFFIX = "(caption|text|report|sentence)?s?"
_ID_SUFFIX = "(id|uid|no|nr|num|number|code)"

_IMAGE_TIERS = (
    "image|filename|image(path|file|name|filename)|img(path|name|file)?",
    "file|filepath|path|images|image(paths|files|names)|photo|picture|pic|이미지|파일명|파일|图片|图像|文件名|画像",
)
# These match only if the column's values are file names.
FEATURE_COLUMNS = "(features?|feats?|embeddings?)(path|file)?s?"
OTHER_SOURCE_COLUMNS = "views?|(slide|wsi|dicom|dcm|scan)s?(path|file|filename)?s?"
# Without an image or id column, the finest-grained of these names the file or directory.
FALLBACK_IMAGE_TIERS = (
    f"(slide|wsi|dicom)({_ID_SUFFIX}|name|s)?",
    "(image|case|study|series)?(folder|dir|directory)|(case|study|series)path",
    f"(series|scan|video){_ID_SUFFIX}?",
    f"(study|exam|accession|specimen){_ID_SUFFIX}?|studyinstanceuid",
    f"case({_ID_SUFFIX}|name)?|uid",
)
# With an image column, the first of these with one value per image gives the ids of results.
IMAGE_ID_TIERS = (
    f"(slide|wsi|dicom)({_ID_SUFFIX}|name|barcode)?",
    f"(sample|photo|picture|file|item|record|example|series|scan|video){_ID_SUFFIX}",
    f"(study|exam|accession|specimen|case){_ID_SUFFIX}|uid",
)
# If no other column identifies the images, a single column that matches these provides the ids.
FALLBACK_ID_COLUMNS = "(sample|photo|picture|file|item|record|example|question)id|qid"
_CAPTION = "captions?"
_GENERIC_TEXT = (
    "(text|sentence|description|report)s?|findings|impression|alttext|"
    "캡션|설명|소견|보고서|판독문|描述|报告|説明"
)
GROUND_TRUTH_COLUMNS = (
    f"(ref|reference|gt|groundtruth|truth|gold|target|true|actual|human){_TEXT_SUFFIX}|"
    f"{_TEXT_SUFFIX}(ref|gt|true)"
)
_PREDICTION = (
    f"(pred|predict|predicted|prediction|gen|generated|generation|hyp|hypothesis|hypotheses|"
    f"candidate|output|modeloutput){_TEXT_SUFFIX}|{_TEXT_SUFFIX}(pred|predicted|generated)"
)
AMBIGUOUS_TEXT_COLUMNS = "comment|raw"  # used as captions only if no other column has text

# For each role, tiers of patterns. The first tier with a match is used.
_TIERS = {
    "image": _IMAGE_TIERS,
    "id": ("imageid|imgid", "id"),
    "split": ("split", "set|subset|partition"),
    "caption": (_CAPTION, _GENERIC_TEXT, f"{AMBIGUOUS_TEXT_COLUMNS}|prediction"),
    "reference": (f"{_CAPTION}|{GROUND_TRUTH_COLUMNS}", _GENERIC_TEXT, AMBIGUOUS_TEXT_COLUMNS),
    "prediction": (_PREDICTION, _CAPTION, _GENERIC_TEXT, AMBIGUOUS_TEXT_COLUMNS),
    # The coarsest unit comes first: a patient has studies, and a study has slides.
    "group": (
        f"(patient|participant)({_ID_SUFFIX}|name)?|(subject|person|pt|pat){_ID_SUFFIX}|mrn|"
        ".*(patient|participant|subject|donor)(id|uu?id|barcode|identifier)|"
        "환자(번호|id)?|患者(id|编号|番号)?|(paciente|patienten)(id|nummer)?",
        f"subject|case{_ID_SUFFIX}?|증례(번호)?|病例(号|编号)?|症例(番号)?",
        f"(study|exam|accession|specimen|lesion|encounter){_ID_SUFFIX}?|studyinstanceuid",
        f"(slide|series|scan|video|group){_ID_SUFFIX}",
    ),
    # A patient is not a case: two visits with the same findings are not views of one case.
    "case": (
        f"(study|exam|accession){_ID_SUFFIX}?|studyinstanceuid",
        f"case{_ID_SUFFIX}?|증례(번호)?|病例(号|编号)?|症例(番号)?",
        f"specimen{_ID_SUFFIX}?|(series|slide){_ID_SUFFIX}|uid",
    ),
}
_QUESTION_TIERS = _TIERS | {
    "image": (*_IMAGE_TIERS, "imageid|imgid"),
    "id": ("questionid|qid|qaid", "id"),
    "question": ("question", "questions|query|prompt|질문|问题|質問"),
    "prediction": (
        _PREDICTION.replace(_TEXT_SUFFIX, "(answer|text)?s?"),
        "answers?",
        "text|response|caption|label",
    ),
    "answer": (
        f"answers?|{GROUND_TRUTH_COLUMNS.replace(_TEXT_SUFFIX, '(answers?)?')}",
        "label|response|답|답변|정답|答案|回答",
    ),
    "choice": ("(choice|option)[a-js]?|multiplechoices", "[a-j]"),
}
# The roles that several columns may share.
MULTI_COLUMN_ROLES = ("image", "caption", "reference", "answer", "choice")


def match_known_names(names: Iterable[str], role: str, questions: bool) -> tuple[int, list[str]]:
    """Return the first tier of `role` that matches any of `names` and its matches, or (-1, [])."""
    for tier, pattern in enumerate((_QUESTION_TIERS if questions else _TIERS)[role]):
        if matches := [name for name in names if matches_pattern(name, pattern, role)]:
            return tier, matches
    return -1, []


def is_patient_name(name: str) -> bool:
    return match_known_names([name], "group", questions=False)[0] == 0


def has_question_columns(names: list[str]) -> bool:
    has_questions = any(
        matches_pattern(name, "question(id)?|qid|answers?", "answer") for name in names
    )
    return has_questions and not has_caption_name(names)


def has_caption_name(names: list[str]) -> bool:
    return any(matches_pattern(name, f"{_CAPTION}|reports?", "caption") for name in names)


def match_explicit_name(names: list[str], explicit_name: str, role: str) -> list[str]:
    """Return the columns that an option value selects. `caption` also selects `caption_1`, etc."""
    if (
        role == "image"
        and "," in explicit_name
        and explicit_name.strip() not in map(str.strip, names)
    ):
        views = [match_explicit_name(names, part, role) for part in explicit_name.split(",")]
        return [name for view_columns in views for name in view_columns] if all(views) else []
    for normalize in (str.strip, normalize_name, lambda name: get_name_stem(name, role)):
        target = explicit_name.strip() if normalize is str.strip else normalize_name(explicit_name)
        if matches := [name for name in names if normalize(name) == target]:
            return matches
    return []


def matches_pattern(name: str, pattern: str, role: str = "") -> bool:
    return bool(re.fullmatch(pattern, get_name_stem(name, role)))


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Case-fold `name` and remove its separators."""
    return re.sub(r"[\W_]+", "", clean_text(name)).casefold()


def strip_column_number(name: str) -> str:
    return normalize_name(name).rstrip("0123456789")


def parse_column_number(name: str) -> int:
    """Return the numeric suffix of `name`, or -1 so that an unnumbered column sorts first."""
    return int(get_name_stem(name)[len(get_name_stem(name, "image")) :][:9] or -1)


def get_name_stem(name: str, role: str = "") -> str:
    """Normalize `name` without a trailing bracketed note, or the number of a multi-column role."""
    stripped = re.sub(r"(?<=\w) *[(\[]\D*[)\]]$", "", clean_text(name))
    return strip_column_number(stripped) if role in MULTI_COLUMN_ROLES else normalize_name(stripped)
