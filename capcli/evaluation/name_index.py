"""Lookup of ids and file names that may be spelled differently in two files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile

from capcli.annotations.path_resolver import split_normalized_path, strip_upload_hash
from capcli.annotations.schema.cell_parsing import normalize_id
from capcli.dataset.records import ImageId
from capcli.media.views import is_source_name

Parts = tuple[str, ...]


class NameIndex:
    """Maps names to item indices. Each method returns the indices of all matching names."""

    def __init__(self, entries: Iterable[tuple[ImageId, int]]) -> None:
        self._entries = list(entries)
        self._by_name = defaultdict(list)
        for name, index in self._entries:
            self._by_name[normalize_id(name)].append(index)

    def find_exact(self, name: ImageId) -> list[int]:
        return self._by_name.get(normalize_id(name), [])

    def find_relative(self, name: ImageId) -> list[int]:
        """Match paths relative to the deepest directory that contains all entries."""
        return self._by_relative_path.get(tuple(split_normalized_path(normalize_id(name))), [])

    def find_by_suffix(self, name: ImageId) -> list[int]:
        """Match normalized paths that end with `name`, or else the longest that it ends with."""
        by_suffix, by_path = self._normalized_paths
        parts = normalize_path(name)
        suffix_matches = (by_path.get(parts[start:]) for start in range(1, len(parts)))
        return by_suffix.get(parts) or next(filter(None, suffix_matches), [])

    @cached_property
    def _by_relative_path(self) -> dict[Parts, list[int]]:
        paths = [tuple(split_normalized_path(normalize_id(name))) for name, _ in self._entries]
        directories_by_depth = zip(*(parts[:-1] for parts in paths), strict=False)
        root_depth = len(list(takewhile(lambda names: len(set(names)) == 1, directories_by_depth)))
        by_path = defaultdict(list)
        for parts, (_, index) in zip(paths, self._entries, strict=True):
            by_path[parts[root_depth:]].append(index)
        return by_path

    @cached_property
    def _normalized_paths(self) -> tuple[dict[Parts, list[int]], dict[Parts, list[int]]]:
        by_suffix, by_path = defaultdict(list), defaultdict(list)
        for name, index in self._entries:
            parts = normalize_path(name)
            by_path[parts].append(index)
            for start in range(len(parts)):
                by_suffix[parts[start:]].append(index)
        return by_suffix, by_path


def normalize_path(name: ImageId) -> Parts:
    """Split a name into parts, without case, extension, COCO's prefix and leading zeros."""
    *directories, stem = split_normalized_path(normalize_id(name)) or [""]
    if is_source_name(stem):
        stem = re.sub(r"^coco_[a-z]+\d{4}_", "", stem.rpartition(".")[0])
        stem = strip_upload_hash(stem) if "/data/upload/" in str(name) else stem
    return *directories, stem.lstrip("0") if stem.isdecimal() else stem


def is_same_file(first: str, second: str) -> bool:
    """Return whether one normalized path ends with the other."""
    if first == second:
        return True
    shorter, longer = sorted(map(normalize_path, (first, second)), key=len)
    return longer[-len(shorter) :] == shorter
