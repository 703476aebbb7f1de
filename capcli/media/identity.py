"""Content keys and metadata of view files, cached so that later runs need not read the files."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from capcli.config.recipe import InputType
from capcli.dataset.duplicates import DECODE_SIZE, compute_perceptual_hash
from capcli.errors import ImageError
from capcli.media import dicom
from capcli.media.archive import find_container
from capcli.media.blank_images import is_uniform
from capcli.media.feature_files import compute_features_key, read_features
from capcli.media.images import (
    compute_content_key,
    decode_image,
    has_more_frames,
    is_8_bit,
    is_image_name,
    read_image_bytes,
)
from capcli.media.slides import open_slide
from capcli.media.view_keys import compute_image_key, compute_slide_key, is_image_key
from capcli.media.views import detect_input_type
from capcli.progress import Reporter
from capcli.runtime.prefetch import prefetch
from capcli.workspace.files import write_atomically

# With coarse timestamps, a recently written file could change again and keep its timestamps.
_MIN_FILE_AGE_SECONDS = 2

_IdentityCache = dict[str, list]  # file name -> [*identity, file version]


class Identity(NamedTuple):
    """The content key and metadata obtained from one read of a view file."""

    key: str
    phash: str = ""  # in hexadecimal
    eight_bit: bool = False
    has_more_frames: bool = False
    kind: InputType = "images"
    width: int = 0  # of precomputed features
    magnification: float | None = None  # of a slide, if its metadata has one
    patient_hash: str = ""  # of a DICOM file's PatientID
    is_uniform: bool = False


def identify_images(
    store: Path, paths: Collection[Path], reporter: Reporter
) -> dict[Path, Identity | ImageError]:
    """Return each file's identity, or the `ImageError` from reading or decoding it."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[find_container(path) or path.parent].append(path)
    results: dict[Path, Identity | ImageError] = {}
    thread_count = min(8, os.cpu_count() or 1)
    with reporter.task("Reading images", len(paths)) as advance:
        for directory, directory_paths in paths_by_directory.items():
            with _open_identity_cache(store, directory) as cache:
                cached = {
                    path: cached_identity
                    for path in directory_paths
                    if (cached_identity := _get_cached_identity(path, cache))
                }
                results |= cached
                advance(len(cached))
                uncached_paths = [path for path in directory_paths if path not in cached]
                identities = prefetch(
                    partial(_identify_file, cache), uncached_paths, 4 * thread_count, thread_count
                )
                for path, identity in zip(uncached_paths, identities, strict=True):
                    results[path] = identity
                    advance(1)
    return results


@contextmanager
def _open_identity_cache(store: Path, directory: Path) -> Iterator[_IdentityCache]:
    path = store / "keys" / f"{compute_content_key(os.fsencode(directory.absolute()))[:32]}-v4.json"
    stored: _IdentityCache = {}
    with suppress(OSError, ValueError):
        stored = json.loads(path.read_bytes())
    cache = dict(stored)
    try:
        yield cache
    finally:
        if (snapshot := dict(cache)) != stored:  # threads may still be adding to it
            write_atomically(path, json.dumps(snapshot))


def _get_cache_key(path: Path) -> str:
    return path.parent.name if find_container(path) else path.name


def _get_cached_identity(path: Path, cache: _IdentityCache) -> Identity | None:
    entry = cache.get(_get_cache_key(path))
    return (
        Identity(*entry[:-1])
        if entry and entry[-1] and entry[-1] == _get_file_version(path)
        else None
    )


def _identify_file(cache: _IdentityCache, path: Path) -> Identity | ImageError:
    file_version, entry = _get_file_version(path), cache.get(_get_cache_key(path))
    try:
        match detect_input_type(path):
            case "feature files":
                bag = read_features(path)
                identity = Identity(
                    compute_features_key(bag), kind="feature files", width=bag.rows.shape[1]
                )
            case "slides":
                identity = _identify_slide(path)
            case _:
                identity = _identify_image(path, Identity(*entry[:-1]) if entry else None)
        identity = identity._replace(patient_hash=_read_patient_hash(path))
    except ImageError as error:
        return error
    cache[_get_cache_key(path)] = [*identity, file_version]
    return identity


def _identify_image(path: Path, cached_identity: Identity | None) -> Identity:
    data = read_image_bytes(path)
    if cached_identity and is_image_key(cached_identity.key, data):
        return cached_identity
    image = decode_image(data, path, DECODE_SIZE)
    return Identity(
        compute_image_key(data, path),
        compute_perceptual_hash(image).hex(),
        is_8_bit(data, path),
        has_more_frames(data, path),
        is_uniform=is_uniform(image),
    )


def _read_patient_hash(path: Path) -> str:
    """Return the hash of PatientID if `path` is a DICOM file or a frame of one."""
    if is_image_name(path.name) or find_container(path):
        return ""
    file = path if path.exists() else path.parent
    return dicom.read_summary(file).patient_hash if dicom.is_dicom(file) else ""


def _identify_slide(path: Path) -> Identity:
    with open_slide(path) as slide:
        slide.find_tissue_tiles(round(slide.box[2]))  # a blank slide is skipped like a damaged one
        phash = compute_perceptual_hash(slide.overview).hex()
        key = compute_slide_key(slide)
        return Identity(key, phash, kind="slides", magnification=slide.magnification)


def _get_file_version(path: Path) -> list[int] | None:
    """Return the file's size and timestamps, or None if they cannot reliably detect a change.

    ctime reveals an edit even when a tool restores mtime. On Windows, ctime is the creation time
    instead.
    """
    try:
        status = _stat_enclosing_file(path)
    except OSError, ValueError:
        return None
    if sys.platform == "win32" or time.time() - status.st_ctime <= _MIN_FILE_AGE_SECONDS:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _stat_enclosing_file(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except NotADirectoryError:  # `path` is an embedded image or a DICOM frame
        return _stat_enclosing_file(path.parent)
