"""Caption diversity statistics and mode collapse detection."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

_COLLAPSE_THRESHOLD = 0.8
_MIN_IMAGES_FOR_WARNING = 5


def compute_diversity(
    captions: Sequence[str], tokenize: Callable[[str], list[str]], training: Iterable[str] | None
) -> dict[str, float | None]:
    """Compute diversity statistics, and the fraction of captions that occur in `training`."""
    sentences = [tuple(tokenize(text)) for text in captions]
    copied_fraction = None
    if training is not None:
        copied = set(sentences).intersection(tuple(tokenize(text)) for text in training)
        copied_fraction = sum(sentence in copied for sentence in sentences) / len(sentences)
    return {
        "distinct_share": len(set(sentences)) / len(sentences),
        "copied_share": copied_fraction,
        "words_used": len({word for sentence in sentences for word in sentence}),
        "mean_length": sum(map(len, sentences)) / len(sentences),
    }


def compute_top_caption_fraction(captions: Sequence[str]) -> float:
    return max(Counter(captions).values()) / len(captions)


def format_collapse_warning(fraction: float, image_count: int) -> str | None:
    if fraction < _COLLAPSE_THRESHOLD or image_count < _MIN_IMAGES_FOR_WARNING:
        return None
    return (
        f"The model gives {fraction:.0%} of the images the same caption, so it mostly ignores "
        "its input. Check that the captions match their images, train longer, or try another "
        "encoder."
    )
