"""Receipts in the user's state directory for generated text. They hold no caption text."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from capcli.errors import CapcliError
from capcli.outputs.overwrite_guard import compute_file_digest, get_state_path
from capcli.workspace.files import write_atomically


class GeneratedTexts:
    """Hashes of the sidecar texts that a model wrote, in one append-only file per directory."""

    def __init__(self) -> None:
        self._hashes_by_directory: dict[Path, set[bytes]] = {}

    def add_text(self, image: Path, text: str) -> None:
        receipt = get_state_path("sidecars", image.parent)
        with suppress(OSError):  # without a receipt, the text is treated as user-written
            receipt.parent.mkdir(parents=True, exist_ok=True)
            with receipt.open("ab") as file:
                file.write(_hash_text(image, text) + b"\n")

    def has_text(self, image: Path, text: str) -> bool:
        return _hash_text(image, text) in self._load_hashes(image.parent)

    def has_directory(self, directory: Path) -> bool:
        return bool(self._load_hashes(directory))

    def _load_hashes(self, directory: Path) -> set[bytes]:
        if directory not in self._hashes_by_directory:
            hashes = self._hashes_by_directory[directory] = set()
            with suppress(OSError):
                hashes.update(get_state_path("sidecars", directory).read_bytes().split())
        return self._hashes_by_directory[directory]


def save_row_index(
    output: Path, job: str, rows_by_key: Mapping[str, Any], sources: Sequence[str]
) -> None:
    """Record which source files the rows of a complete `output` were generated from."""
    with suppress(OSError, CapcliError):  # without an index, a rerun captions every image
        index = {
            "output_digest": compute_file_digest(output).hex(),
            "job_digest": _hash_job(job),
            "rows": rows_by_key,
            "sources": sources,
        }
        write_atomically(get_state_path("rows", output), json.dumps(index))


def load_row_index(output: Path, job: str) -> dict[str, Any]:
    """Return the recorded rows, if neither `output` nor `job` has changed since."""
    index = _load_index(output)
    return dict(index["rows"]) if index.get("job_digest") == _hash_job(job) else {}


def load_row_sources(output: Path) -> list[str]:
    """Return the recorded source paths, if `output` has not changed since."""
    return list(_load_index(output).get("sources", ()))


def _load_index(output: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        index = json.loads(get_state_path("rows", output).read_bytes())
        if index.get("output_digest") == compute_file_digest(output).hex():
            return dict(index)
    return {}


def _hash_job(job: str) -> str:
    return hashlib.sha256(job.encode()).hexdigest()


def _hash_text(image: Path, text: str) -> bytes:
    data = os.fsencode(image.name) + b"\0" + text.encode(errors="replace")
    return hashlib.sha256(data).hexdigest()[:32].encode()
