"""The results of a long job, logged beside its output so that it can resume.

A journal is append-only JSON Lines. An object describes a job's settings, and each array after it
is a result of that job: `[key, result, source path]`. A last line `"saved"` means that the output
holds the results.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from capcli.errors import CapcliError
from capcli.outputs.overwrite_guard import resolve_links
from capcli.workspace.files import acquire_file_lock, copy_permissions

_SAVED = "saved"


class JournalEntry(NamedTuple):
    """The result for one case."""

    job: str  # the settings, as JSON
    key: str  # from `compute_source_key`
    result: Any
    source: str | None = None  # the case's first path; capcli 0.2.0 recorded none


@dataclass
class JournalContents:
    """The entries of all jobs that have written to one journal."""

    entries: list[JournalEntry] = field(default_factory=list)
    saved_count: int = 0  # the number of leading entries that belong to completed jobs

    def list_unsaved_entries(self) -> list[JournalEntry]:
        return self.entries[self.saved_count :]


def read_journal(output: Path) -> JournalContents:
    """Read the journal of `output`. A missing journal has no entries."""
    path, contents, job = _get_companion_path(output, "unfinished"), JournalContents(), ""
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError, TypeError):  # a crash or a full disk may truncate a line
            value = json.loads(line)
            if isinstance(value, dict):
                job = line.decode()
            elif value == _SAVED:
                contents.saved_count = len(contents.entries)
            else:
                contents.entries.append(JournalEntry(job, *value))
    return contents


class JournalWriter:
    """Appends one job's results. The file is not created or modified before the first result."""

    def __init__(self, output: Path, job: str) -> None:
        self._output, self._job = output, job
        self._path = _get_companion_path(output, "unfinished")
        self._has_header = False

    def add_result(self, key: str, result: Any, source: str) -> None:
        self._append_line(json.dumps([key, result, source]))

    def mark_saved(self) -> None:
        self._append_line(json.dumps(_SAVED))

    def delete_file(self) -> None:
        self._path.unlink(missing_ok=True)

    def _append_line(self, line: str) -> None:
        try:
            if not self._has_header:
                self._create_file()
                line = f"\n{self._job}\n{line}"  # the newline ends any truncated last line
            with self._path.open("ab") as file:
                file.write(f"{line}\n".encode())
        except OSError as error:
            raise CapcliError(f"Cannot write {self._path}: {error.strerror}.") from error
        self._has_header = True

    def _create_file(self) -> None:
        """Give the journal the output's permissions, since it holds the same text."""
        self._path.touch()
        copy_permissions(self._output, self._path)
        with suppress(OSError):
            self._path.chmod(self._path.stat().st_mode | stat.S_IWUSR)


@contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Hold the lock that allows one job per output, or raise if another job holds it."""
    path = _get_companion_path(output, "lock")
    message = f"Another capcli job is writing {output}. Wait for it, or choose another --output."
    with acquire_file_lock(path, message):
        try:
            yield
        finally:
            # Safe while locked: filelock retries if the file that it locked has been unlinked.
            with suppress(OSError):
                path.unlink()


def create_unfinished_job_error(output: Path, entries: Sequence[JournalEntry]) -> CapcliError:
    example = f", such as {entries[0].source}" if entries[0].source else ""
    return CapcliError(
        f"{output} belongs to an unfinished `capcli caption` job, which has results for "
        f"{len(entries):,} other inputs{example}. Run that job's command again to finish it, "
        "choose another --output, or add --overwrite to discard those results."
    )


def compute_source_key(paths: Sequence[Path]) -> str:
    """Return a key that changes if any file is edited or replaced. A path may be inside a file."""
    digest = hashlib.sha256()
    for path in paths:
        existing_path = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))  # noqa: PTH110
        status = existing_path.stat()
        digest.update(
            ascii(
                (str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            ).encode()
        )
    return digest.hexdigest()[:32]


def _get_companion_path(output: Path, suffix: str) -> Path:
    target = resolve_links(output)
    name = os.fsencode(target.name)[:200].decode(errors="ignore")
    return target.with_name(f".{name}.{suffix}")
