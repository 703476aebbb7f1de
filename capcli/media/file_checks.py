"""The check that every reader of a view makes before it opens a file."""

from pathlib import Path

from capcli.errors import ImageError


def check_is_file(path: Path) -> None:
    """Raise `ImageError` unless `path` is a regular file. Opening a FIFO would block."""
    if not path.is_file():
        raise ImageError(path, "not a file" if path.exists() else "file not found")
