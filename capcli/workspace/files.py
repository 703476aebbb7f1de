"""File system utilities: atomic writes, locks, and format version and free space checks."""

import errno
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from capcli.errors import CapcliError

PARTIAL_SUFFIX = ".partial"
_RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1, 2)
_LOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def write_atomically(path: Path, contents: bytes | memoryview | str) -> None:
    """Write a temporary file, fsync it and rename it to `path`, preserving permissions.

    After a crash at any point, `path` has either its old or its new contents.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                copy_permissions(path, temporary_path)
                file.write(contents.encode() if isinstance(contents, str) else contents)
                file.flush()
                os.fsync(file.fileno())
            replace_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise CapcliError(f"Cannot write {path}: {error.strerror}.") from error


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, mode and ACL, as far as this user and the file system allow.

    Does nothing if `source` is missing. Call it before writing `target`: it also copies the
    modification time.
    """
    if sys.platform != "win32":
        with suppress(OSError):
            status = source.stat()
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)  # requires root if the owner differs
    with suppress(OSError):
        shutil.copystat(source, target)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, retrying on `PermissionError`.

    Windows denies the rename while a virus scanner or an indexer has either file open.
    """
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(delay_seconds)
        else:
            return
    source.replace(target)


@contextmanager
def acquire_file_lock(path: Path, busy_message: str | None = None) -> Iterator[bool]:
    """Hold an exclusive lock on `path`. The OS releases it even if the process is killed.

    Args:
        path: The lock file.
        busy_message: If set, raise `CapcliError` with this message instead of blocking when another
            process holds the lock.

    Yields:
        False if the file system does not support locks, otherwise True.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout=0 if busy_message else -1))
        except Timeout as error:
            raise CapcliError(busy_message) from error
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _LOCK_UNSUPPORTED_ERRNOS:
                raise
            is_supported = False
        else:
            is_supported = True
        yield is_supported


def find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` if it exists, or else its nearest existing parent."""
    return next(path for path in (directory, *directory.absolute().parents) if path.exists())


def check_format_version(path: Path, actual_version: int, max_version: int) -> None:
    if actual_version > max_version:
        raise CapcliError(
            f"{path} has format version {actual_version}, but this release of capcli supports "
            f"versions up to {max_version}. Upgrade capcli to open it."
        )


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def check_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(find_existing_ancestor(directory)).free
    if required_bytes > free_bytes:
        raise CapcliError(
            f"{directory} needs {format_size(required_bytes)} of disk space, but has only "
            f"{format_size(free_bytes)} free. Free some space, or use another disk."
        )
