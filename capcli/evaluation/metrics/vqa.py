"""The consensus accuracy of the VQA challenge (Antol et al. 2015), equal to its official script."""

import re
from collections.abc import Sequence

NUMBER_WORDS = {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
} | {"none": "0"}

_PUNCTUATION = '!"()+,-/;<=>?@[\\]_`{}'
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't
    mightn't've might've mustn't must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've
    should've shouldn't shouldn't've somebody'd somebody'd've somebody'll somebody's someone'd
    someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've
    weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll
    who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've
    you'd you'd've you'll you're you've
""".split()  # noqa: SIM905
# Maps a contraction with one missing apostrophe to its correct spelling.
_CONTRACTION_FIXES = {
    word[:i] + word[i + 1 :]: word
    for word in _CONTRACTIONS
    for i, character in enumerate(word)
    if character == "'"
}


def compute_consensus_accuracy(answer: str, references: Sequence[str]) -> float:
    """Compute min(matches / 3, 1), averaged over all leave-one-out subsets of annotators."""
    if len(set(references)) > 1:  # the official script does not normalize unanimous answers
        answer, references = (
            _normalize_answer(answer),
            [_normalize_answer(text) for text in references],
        )
    match_count, other_count = (
        references.count(answer),
        len(references) - references.count(answer),
    )
    return (
        match_count * min((match_count - 1) / 3, 1) + other_count * min(match_count / 3, 1)
    ) / len(references)


def _normalize_answer(text: str) -> str:
    has_number = re.search(r"\d,\d", text)
    replacements = {
        mark: "" if has_number or f"{mark} " in text or f" {mark}" in text else " "
        for mark in _PUNCTUATION
        if mark in text
    }
    text = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(replacements)), count=32)
    words = (NUMBER_WORDS.get(word, word) for word in text.lower().split())
    return " ".join(
        _CONTRACTION_FIXES.get(word, word) for word in words if word not in ("a", "an", "the")
    )
