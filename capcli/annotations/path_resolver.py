"""Resolution of the image names in annotations to files or case directories."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from capcli.annotations.schema.cell_parsing import is_url
from capcli.annotations.schema.split_names import infer_directory_split
from capcli.errors import CapcliError, format_truncated_list
from capcli.media.archive import EmbeddedPath
from capcli.media.feature_files import is_feature_file
from capcli.media.images import is_image_name
from capcli.media.views import find_sources

LABEL_STUDIO_URL = re.compile(r"(?:https?://[^/]+)?/data/(upload/\d+/|local-files/\?d=)(.+)")

_PathIndex = dict[tuple[str, ...], list[Path]]


class ImageLocator:
    """Resolves image names below `root`.

    Matching tolerates letter case, backslashes, and omitted directories and extensions. An
    ambiguous name is an error.
    """

    def __init__(self, root: Path, accepts_images_option: bool = True) -> None:
        if not root.is_dir():
            raise CapcliError(f"The image directory {root} does not exist.")
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 (must not resolve symlinks)
        self._advice = ", or select one directory with --images" if accepts_images_option else ""
        self._root_text = str(self.root)
        self._resolved_paths: dict[tuple[str, str | None], Path] = {}
        self._missing_names: set[str] = set()
        self._indexes: dict[tuple[bool, int], _PathIndex] = {}

    def find_path(self, name: str, location: str, split: str | None = None) -> Path:
        """Return the file or directory that `name` refers to, or else its nonexistent literal path.

        Args:
            name: The image name as written in the annotations.
            location: The file and line of the name, for error messages.
            split: The row's split, which selects among matches in several split directories.

        Raises:
            CapcliError: If `name` is ambiguous, or is a URL with no local file.
        """
        if (name, split) not in self._resolved_paths:
            literal = os.path.normpath(os.path.join(self._root_text, name.replace("\\", "/")))  # noqa: PTH118
            resolved: Path | None = Path(literal)
            # Unlike pathlib, os.path tolerates names that the operating system rejects.
            if not isinstance(name, EmbeddedPath) and not os.path.isfile(literal):  # noqa: PTH113
                resolved = self._resolve_inexact_name(name, literal, location, split)
            if resolved is None:
                self._missing_names.add(name)
            self._resolved_paths[name, split] = resolved or Path(literal)
        return self._resolved_paths[name, split]

    def has_path(self, name: str, location: str, split: str | None = None) -> bool:
        self.find_path(name, location, split)
        return name not in self._missing_names

    def get_display_name(self, path: Path) -> str:
        """Return the file name, or the relative path if another resolved image has that name."""
        if self._name_counts[path.name] == 1:
            return path.name
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    @cached_property
    def images(self) -> list[Path]:
        """All images, slides and feature files below `root`."""
        return list(find_sources(self.root))

    def _resolve_inexact_name(
        self, name: str, literal: str, location: str, split: str | None
    ) -> Path | None:
        matches = next(filter(None, map(self._search_index, _list_name_variants(name))), [])
        if not matches and os.path.isdir(literal) and not self.root.is_relative_to(literal):  # noqa: PTH112
            return Path(literal)
        matches = (
            matches
            or self._search_index(name, use_directories=True)
            or self._paths_by_number.get(name, [])
        )
        if len(matches) > 1 and len(matches := self._select_best_matches(matches, split)) > 1:
            raise CapcliError(
                f"{location}: {name} could be {format_truncated_list(matches)}. Write its "
                f"directory and extension{self._advice}."
            )
        if not matches and is_url(name):
            raise CapcliError(
                f"{location}: {name[:80]} is a URL, and capcli does not download images. Download "
                "them with img2dataset, and pass its output directory."
            )
        return matches[0] if matches else None

    def _search_index(self, name: str, use_directories: bool = False) -> list[Path]:
        parts = tuple(split_normalized_path(name))
        matches = self._get_index(use_directories, -len(parts)).get(parts, [])
        if not matches and (PureWindowsPath(name).drive or name.startswith("/") or is_url(name)):
            # An absolute path from another machine ends with the path relative to `root`.
            relative_index = self._get_index(
                use_directories, len(split_normalized_path(self._root_text))
            )
            suffixes = (parts[start:] for start in range(len(parts)))
            matches = [path for suffix in suffixes for path in relative_index.get(suffix, [])]
        return matches

    def _select_best_matches(self, paths: list[Path], split: str | None) -> list[Path]:
        """Prefer the paths in the directory of `split`, since each split may have its own 1.jpg."""
        split_paths = [
            path
            for path in paths
            if split and infer_directory_split(path.relative_to(self.root).parts[:-1]) == split
        ]
        return _exclude_derived_files(split_paths or paths)

    @cached_property
    def _paths_by_number(self) -> dict[str, list[Path]]:
        """Paths by numeric stem without leading zeros, since spreadsheets convert 0007 to 7."""
        index = defaultdict(list)
        for path in self.images:
            if path.stem.isdecimal():
                index[path.stem.lstrip("0") or "0"].append(path)
        return index

    def _get_index(self, use_directories: bool, start: int) -> _PathIndex:
        """Return the cached index of files or directories by the path components `[start:]`.

        Files are also indexed without their extension.
        """
        if (use_directories, start) not in self._indexes:
            index = self._indexes[use_directories, start] = defaultdict(list)
            for path in self._directories if use_directories else self.images:
                *parents, name = split_normalized_path(str(path))
                for variant in [name] if use_directories else [name, name.rpartition(".")[0]]:
                    index[(*parents, variant)[start:]].append(path)
        return self._indexes[use_directories, start]

    @cached_property
    def _directories(self) -> list[Path]:
        parents = {path.parent for path in self.images}
        ancestors = {directory for parent in parents for directory in (parent, *parent.parents)}
        return sorted(ancestors - {self.root, *self.root.parents})

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(path.name for path in set(self._resolved_paths.values()))


def _list_name_variants(name: str) -> list[str]:
    """Return `name`, and the paths that it may refer to if it is a Label Studio URL.

    Label Studio serves files under its own URLs, and prefixes uploads with a hash.
    """
    if match := LABEL_STUDIO_URL.fullmatch(name):
        path = unquote(match[2])
        return [name, path, f"/{path}", strip_upload_hash(path), path.rpartition("/")[2]]
    return [name]


def strip_upload_hash(name: str) -> str:
    return re.sub(r"^[0-9a-f]{8}-", "", name)


def _exclude_derived_files(paths: list[Path]) -> list[Path]:
    """Drop the paths that other tools derived from the preferred file.

    CLAM stores its most complete features in h5_files. Diffusion trainers cache feature files next
    to the images.
    """
    image_stems = {path.with_suffix("") for path in paths if is_image_name(path.name)}
    return [path for path in paths if path.parent.name == "h5_files"] or [
        path
        for path in paths
        if not (is_feature_file(path) and path.with_suffix("") in image_stems)
    ]


def split_normalized_path(name: str) -> list[str]:
    return [
        part
        for part in _normalize_name(name).replace("\\", "/").split("/")
        if part not in ("", ".")
    ]


def _normalize_name(name: str) -> str:
    if not name.isascii():  # a name whose bytes are not UTF-8 is most often Latin-1
        name = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), name)
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").casefold()
