"""Overwrite protection for files outside capcli's own directories."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from platformdirs import user_state_path

from capcli.errors import CapcliError
from capcli.workspace.files import find_existing_ancestor, write_atomically

_DIGEST_BYTES = 32


def is_written_by_capcli(path: Path) -> bool:
    """Return whether `path` still holds exactly what a command wrote there."""
    try:
        receipt = get_state_path("written", path).read_bytes()
        return compute_file_digest(path) in (receipt[:_DIGEST_BYTES], receipt[_DIGEST_BYTES:])
    except OSError:
        return False


class Outputs:
    """Guarded writes for one command. `inputs` are the files that it reads and must not replace."""

    def __init__(self, inputs: Iterable[object] = (), overwrite: bool = False) -> None:
        self._inputs = [path for path in inputs if isinstance(path, str | os.PathLike)]
        self.overwrite = overwrite
        # Each path's digest when this command first checked or last wrote it; None if absent.
        self._expected_digests: dict[Path, bytes | None] = {}

    def check_path(
        self, path: Path, is_capcli_output: Callable[[Path], bool] = is_written_by_capcli
    ) -> None:
        """Raise unless `path` may be written. Call it before long work, to fail early.

        `overwrite` applies to the contents at the first call, and not to a later modification.
        """
        check_writable_location(path)
        if self.is_input(path):
            raise CapcliError(f"{path} is an input of this command. Write to another file.")
        digest = compute_file_digest(path) if path.exists() else None
        if digest and path in self._expected_digests:
            if digest != self._expected_digests[path]:
                raise CapcliError(
                    f"{path} was modified while this command was running, so it is not replaced. "
                    "Rename it and run the command again."
                )
        elif digest and not self.overwrite:
            _check_replaceable(path, is_capcli_output)
        self._expected_digests[path] = digest

    def write(self, path: Path, contents: bytes | str) -> None:
        """Replace `path` atomically. A symbolic link is kept, and its target is replaced."""
        self.check_path(path)
        data = contents.encode() if isinstance(contents, str) else contents
        digest = hashlib.sha256(data).digest()
        # The receipt is written first and lists both digests, so it is valid after any crash.
        with suppress(OSError, CapcliError):  # without a receipt, a rerun requires --overwrite
            previous_digest = compute_file_digest(path) if is_written_by_capcli(path) else b""
            write_atomically(get_state_path("written", path), digest + previous_digest)
        write_atomically(resolve_links(path) if path.is_symlink() else path, data)
        self._expected_digests[path] = digest

    def is_input(self, path: Path) -> bool:
        return path.exists() and _get_file_identity(path) in self._input_identities

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_get_file_identity(path) for path in map(Path, self._inputs) if path.exists()}


def check_writable_location(path: Path) -> None:
    target = resolve_links(path)
    directory = find_existing_ancestor(target.parent)
    is_special_file = os.path.lexists(target) and not target.is_file()
    if is_special_file or not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise CapcliError(f"Cannot write {path}. Name a regular file in a writable directory.")


def resolve_links(path: Path) -> Path:
    return Path(os.path.realpath(path))


def get_state_path(category: str, path: Path) -> Path:
    """Return the file in the user's state directory that holds `category` data about `path`."""
    name = hashlib.sha256(os.fsencode(resolve_links(path))).hexdigest()[:32]
    return user_state_path("capcli", appauthor=False) / category / name


def compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_read_only(path: Path) -> bool:
    return path.exists() and not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)


def _check_replaceable(path: Path, is_capcli_output: Callable[[Path], bool]) -> None:
    advice = "Choose another name, or add --overwrite to replace it."
    if not is_capcli_output(path):
        raise CapcliError(f"{path} exists, and is not an unmodified capcli output. {advice}")
    if _is_read_only(path):  # a rename would replace it regardless
        raise CapcliError(f"{path} is read-only. {advice}")


def _get_file_identity(path: Path) -> tuple[int, int]:
    """Return a value that is equal under any link, relative path or letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino
