"""Detection of duplicate images and related records, shared by splitting and `evaluate`.

A re-encoded, retagged or resized image is a duplicate. The perceptual hash has two parts, and both
must match. The signs of the low-frequency DCT coefficients encode structure. Block means encode
what the signs miss: brightness, color, and small differences between images that share a template.
"""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from PIL import Image

from capcli.dataset.records import Record, View

DECODE_SIZE = 96
_SIGN_BYTES, _HASH_BYTES = 32, 32 + 8 * 8 + 2 * 2 * 2

_THUMBNAIL_SIZE, _FREQUENCY_COUNT = 64, 16
_MAX_HAMMING_DISTANCE = 20  # of 256
_MAX_MEAN_DIFFERENCE = 7  # of 255
_MAX_CLUSTER_SIZE = 24
_NEIGHBOR_COUNT = 4

_DCT_BASIS = np.cos(
    np.outer(np.arange(_FREQUENCY_COUNT), np.arange(_THUMBNAIL_SIZE) + 0.5)
    * np.pi
    / _THUMBNAIL_SIZE
)


def compute_perceptual_hash(image: Image.Image) -> bytes:
    """Hash an RGB image: 256 sign bits, 8 x 8 luma means, and 2 x 2 means per chroma channel."""
    thumbnail = image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR).convert(
        "YCbCr"
    )
    luma, *chroma = thumbnail.split()
    spectrum = _DCT_BASIS @ np.asarray(luma) @ _DCT_BASIS.T / _THUMBNAIL_SIZE**2
    # A symmetric image has many zero coefficients, whose signs would be noise.
    signs = spectrum > max(0.03, 0.1 * np.median(np.abs(spectrum)))
    means = [luma.resize((8, 8), Image.Resampling.BILINEAR)]
    means += [plane.reduce(_THUMBNAIL_SIZE // 2) for plane in chroma]
    return np.packbits(signs).tobytes() + b"".join(part.tobytes() for part in means)


def stack_hashes(hashes: Iterable[bytes]) -> np.ndarray:
    """Return the distinct `hashes` as a uint8 array (N, 104)."""
    joined = b"".join(dict.fromkeys(hashes))
    return np.frombuffer(joined, np.uint8).reshape(-1, _HASH_BYTES)


def select_informative_views(record: Record) -> Sequence[View]:
    """Return the views without blank slices, which unrelated scans share, unless all are blank."""
    if len(record.views) == 1:
        return record.views
    return [view for view in record.views if not _is_blank(view.phash)] or record.views


def has_group(record: Record) -> bool:
    """Return whether the record has a group from its table or a DICOM patient hash."""
    return record.group is not None or any(view.patient_hash for view in record.views)


def label_connected_records(records: Sequence[Record], include_groups: bool = True) -> np.ndarray:
    """Label each record with the lowest index of its connected component.

    Records are connected by duplicate images and, if `include_groups` is true, by equal groups and
    equal patient hashes. Splits, leak checks, confidence intervals and paired tests use the labels.
    """
    indexed_views = [
        (i, view) for i, record in enumerate(records) for view in select_informative_views(record)
    ]
    hashes = stack_hashes(view.phash for _, view in indexed_views if view.phash)
    cluster_by_hash = dict(zip(map(bytes, hashes), _cluster_hashes(hashes).tolist(), strict=True))
    relations: list[list[tuple[int, Hashable]]] = [
        [(i, view.key) for i, view in indexed_views if view.key],
        [(i, cluster_by_hash[view.phash]) for i, view in indexed_views if view.phash],
    ]
    if include_groups:
        relations += [
            [(i, r.group) for i, r in enumerate(records) if r.group is not None],
            [(i, v.patient_hash) for i, r in enumerate(records) for v in r.views if v.patient_hash],
        ]
    return label_components(len(records), relations)


def label_components(count: int, relations: Iterable[Sequence[tuple[int, Hashable]]]) -> np.ndarray:
    """Label `count` items with the lowest index of their connected component.

    Each relation lists (item index, value) pairs, and connects the items with equal values.
    """
    labels = np.arange(count)
    for pairs in relations:
        first_indices: dict[Hashable, int] = {}
        targets = [first_indices.setdefault(value, index) for index, value in pairs]
        labels = _merge_components(
            labels, np.array([index for index, _ in pairs], int), np.array(targets, int)
        )
    return labels


def _is_blank(phash: bytes) -> bool:
    """Return whether the image is uniform, in which case only the DC sign bit can be set."""
    return bool(phash) and int.from_bytes(phash[:_SIGN_BYTES]).bit_count() <= 1


def _cluster_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return a label (N,) for each of `hashes` (N, 104). Duplicate images share a label.

    The hashes are sorted by each window of 64 sign bits in turn, and only neighbors are compared.
    Duplicates differ in few bits, so some sort order makes them adjacent.
    """
    signs, means = hashes[:, :_SIGN_BYTES], hashes[:, _SIGN_BYTES:].astype(np.int16)
    words = np.ascontiguousarray(signs).view(np.uint64)
    indexes = labels = np.arange(len(hashes))
    for start in range(_SIGN_BYTES):
        window = np.ascontiguousarray(signs[:, np.arange(start, start + 8) % _SIGN_BYTES])
        # Uniform images have identical signs, so one of the means breaks the tie.
        order = np.lexsort((means[:, 2 * start], window.view(">u8")[:, 0]))
        sorted_words = words[order]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(sorted_words[offset:] ^ sorted_words[:-offset]).sum(1)
            candidates = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
            first, second = order[candidates], order[candidates + offset]
            is_duplicate = (
                np.abs(means[first] - means[second]).max(1, initial=0) <= _MAX_MEAN_DIFFERENCE
            )
            labels = _merge_components(labels, first[is_duplicate], second[is_duplicate])
    # A large cluster, such as forms or charts, is images with a common template, not duplicates.
    return np.where(np.bincount(labels)[labels] > _MAX_CLUSTER_SIZE, indexes, labels)


def _merge_components(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Union the components of each index pair in `first` and `second` (vectorized union-find).

    Each item is labelled with the lowest index of its component.
    """
    while (labels[first] != labels[second]).any():
        roots, labels = (labels[first], labels[second]), labels.copy()
        np.minimum.at(labels, np.maximum(*roots), np.minimum(*roots))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels
