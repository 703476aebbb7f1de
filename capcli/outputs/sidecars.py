"""Lookup of the sidecar text files of an image or a case directory, for reading and writing."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# In order of precedence. capcli itself creates only NAME.txt, so any other name has priority.
_SIDECAR_SUFFIXES = (".caption", ".captions", ".cap", ".text", ".txt")


def is_text_file(path: Path) -> bool:
    return path.suffix.lower() in _SIDECAR_SUFFIXES


def get_default_sidecar(source: Path) -> Path:
    """Return the sidecar to create for an image or a case directory that has none."""
    return source.with_name(f"{source.name if source.is_dir() else source.stem}.txt")


def list_sidecar_names(source: Path) -> list[str]:
    """Return every name that a sidecar of `source` can have, in order of precedence."""
    return [f"{stem}{suffix}" for stem in _list_stems(source) for suffix in _SIDECAR_SUFFIXES]


def _list_stems(source: Path) -> list[str]:
    return list(dict.fromkeys([source.name, source.stem]))


class _DirectoryListing:
    """The text files of one directory, indexed by stem."""

    def __init__(self, directory: Path) -> None:
        names: list[str] = []
        with suppress(OSError):
            names = [name for name in os.listdir(directory) if name[0] != "."]  # noqa: PTH208
        self.text_names = {name for name in names if name.lower().endswith(_SIDECAR_SUFFIXES)}
        others = [name for name in names if name not in self.text_names] if self.text_names else []
        self._source_stems = {*others, *(name.rpartition(".")[0] for name in others)}
        self._by_folded_stem = defaultdict(list)
        for name in self.text_names:
            stem, _, extension = name.rpartition(".")
            precedence = _SIDECAR_SUFFIXES.index(f".{extension.lower()}")
            self._by_folded_stem[stem.casefold()].append((precedence, name, stem))

    def match_stem(self, stem: str) -> list[str]:
        """Return the names of the text files with this stem, in order of precedence.

        Letter case is ignored, unless another file has exactly the text file's stem.
        """
        return [
            name
            for _, name, text_stem in sorted(self._by_folded_stem.get(stem.casefold(), ()))
            if text_stem == stem or text_stem not in self._source_stems
        ]


class SidecarIndex:
    """Finds sidecars. Each directory is listed once, when it is first needed."""

    def __init__(self) -> None:
        self._listings: dict[Path, _DirectoryListing] = {}

    def find_sidecars(self, source: Path) -> list[Path]:
        """Return the text files beside `source` that are named after it, in order of precedence."""
        listing = self._get_listing(source.parent)
        stems = _list_stems(source)
        return [source.with_name(name) for stem in stems for name in listing.match_stem(stem)]

    def find_case_sidecars(self, directory: Path) -> list[Path]:
        """Return the sidecars beside a case directory, or else the only text file inside it."""
        if sidecars := self.find_sidecars(directory):
            return sidecars
        names = self._get_listing(directory).text_names
        return [directory / name for name in names] if len(names) == 1 else []

    def match_directory(self, images: Sequence[Path], root: Path) -> dict[Path, list[Path]]:
        """Map each image below `root` to its sidecars.

        If no image has one and several subdirectories do, map those case directories instead.
        """
        by_image = {image: self.find_sidecars(image) for image in images}
        if any(by_image.values()):
            return by_image
        return self._match_case_directories(images, root) or by_image

    def _match_case_directories(self, images: Sequence[Path], root: Path) -> dict[Path, list[Path]]:
        by_case: dict[Path, list[Path]] = {}
        for parent in dict.fromkeys(image.parent for image in images):
            if parent == root:
                return {}
            relative = parent.relative_to(root)
            directories = (root / path for path in (relative, *relative.parents[:-1]))
            case = next(filter(self.find_case_sidecars, directories), parent)
            by_case[case] = self.find_case_sidecars(case)
        # A text file in only one directory is a README.
        return by_case if sum(map(bool, by_case.values())) > 1 else {}

    def _get_listing(self, directory: Path) -> _DirectoryListing:
        if directory not in self._listings:
            self._listings[directory] = _DirectoryListing(directory)
        return self._listings[directory]
