"""The content keys of images and slides, and the check that a file still has its key.

A key is the SHA-256 of the file. Where a display parameter overrides the default one, the key
also covers that parameter, so features that were stored under the default are not reused.
"""

import hashlib
from pathlib import Path

from capcli.dataset.records import View
from capcli.errors import ImageError
from capcli.media.images import (
    DISPLAY_OVERRIDES,
    compute_content_key,
    find_display_override,
    read_image_bytes,
)
from capcli.media.slide_formats import list_slide_files
from capcli.media.slides import Slide


def compute_image_key(data: bytes, name: object) -> str:
    """Return the key of the image file `data`. `name` is used in errors."""
    file_key, override = compute_content_key(data), find_display_override(data, name)
    return _derive_key(file_key, override) if override else file_key


def is_image_key(key: str, data: bytes) -> bool:
    """Return whether `key` was computed from the image file `data`, without decoding it."""
    file_key = compute_content_key(data)
    return key == file_key or any(key == _derive_key(file_key, o) for o in DISPLAY_OVERRIDES)


def read_verified_bytes(view: View) -> bytes:
    """Read an image file. Raise `ImageError` if `view.key` is set and no longer matches it."""
    data = read_image_bytes(view.path)
    if view.key and not is_image_key(view.key, data):
        raise FileChangedError(view.path)
    return data


def compute_slide_key(slide: Slide) -> str:
    return _list_slide_keys(slide)[-1]


def verify_slide(view: View, slide: Slide) -> None:
    """Raise `ImageError` if `view.key` is set and no longer matches `slide`."""
    if view.key and view.key not in _list_slide_keys(slide):
        raise FileChangedError(view.path)


class FileChangedError(ImageError):
    """A file whose content differs from what preprocessing read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "the file has changed since it was preprocessed")


def _list_slide_keys(slide: Slide) -> list[str]:
    """Return the key of the slide's files, then any key that also covers its magnification."""
    file_key, *other_keys = map(_hash_file, list_slide_files(slide.path))
    if other_keys:
        file_key = compute_content_key(" ".join(sorted([file_key, *other_keys])).encode())
    if slide.path.suffix.lower() in (".vms", ".vmu"):
        file_key = _derive_key(file_key, slide.quick_hash)  # the file only lists the image files
    if slide.magnification == slide.nominal_magnification:
        return [file_key]
    return [file_key, _derive_key(file_key, f"magnification={slide.magnification:g}")]


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ImageError(path, str(error.strerror).lower()) from error


def _derive_key(file_key: str, parameter: str) -> str:
    return compute_content_key(f"{file_key} {parameter}".encode())
