"""Detection of segmentation and loss masks that are stored among the images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from capcli.errors import format_truncated_list
from capcli.media.images import is_image_name
from capcli.progress import Reporter

MASK_REASON = "a mask file"

_TRAINER_SUFFIXES = ("-masklabel", "-condlabel")  # OneTrainer's mask and conditioning image
_MASK_WORD = r"(?:masks?|seg|segmentations?)"
_MASK_STEM = re.compile(rf"(.+?)[-_. ]{_MASK_WORD}(?:[-_]?\d+)?|{_MASK_WORD}[-_](.+)")
_MASK_DIRECTORY = re.compile(_MASK_WORD)
_MASK_HINT = re.compile("mask|seg|condlabel", re.IGNORECASE)  # a quick test before the others
_MAX_MASK_COLORS = 256


def exclude_masks(files: Sequence[Path], reporter: Reporter) -> list[Path]:
    """Return `files` without the masks, and list the masks in a note."""
    masks = find_masks(files)
    if not masks:
        return list(files)
    reporter.note(f"Left out mask files: {format_truncated_list(masks, 3)}.")
    excluded = set(masks)
    return [path for path in files if path not in excluded]


def find_masks(files: Sequence[Path]) -> list[Path]:
    """Return the masks among `files`.

    A name such as `face_mask.png` or `masks/1.png` may also be a photo's. Such a file is a mask
    only if the image that it refers to is among `files`, and it is grayscale or has few colors.
    """
    candidates = [path for path in files if _MASK_HINT.search(str(path))]
    paths_by_stem = defaultdict(list)
    for path in files if candidates else ():
        if is_image_name(path.name):
            paths_by_stem[path.stem.casefold()].append(path)

    def is_mask(path: Path) -> bool:
        stem = path.stem.casefold()
        if stem.endswith(_TRAINER_SUFFIXES):
            return True
        if match := _MASK_STEM.fullmatch(stem):
            has_source_image = (match[1] or match[2]) in paths_by_stem
        else:
            has_source_image = _is_in_mask_directory(path) and not all(
                map(_is_in_mask_directory, paths_by_stem[stem])
            )
        return has_source_image and _has_mask_pixels(path)

    return [path for path in candidates if is_image_name(path.name) and is_mask(path)]


def _is_in_mask_directory(path: Path) -> bool:
    return len(path.parts) > 1 and bool(_MASK_DIRECTORY.fullmatch(path.parts[-2].casefold()))


def _has_mask_pixels(path: Path) -> bool:
    try:
        with Image.open(
            path, formats=("PNG", "JPEG", "TIFF", "BMP", "GIF", "PPM", "WEBP")
        ) as image:
            return len(image.getbands()) == 1 or image.getcolors(_MAX_MASK_COLORS) is not None
    except Exception:  # an unreadable file is reported when it is loaded as an image
        return False
