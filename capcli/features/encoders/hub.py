"""Locating and downloading the files of `hf:NAME` or `hf:DIRECTORY`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import DryRunError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from capcli.config.recipe import HF_PREFIX, KNOWN_REVISIONS, EncoderChoice
from capcli.errors import CapcliError, summarize_error
from capcli.features.encoders.hub_errors import clamp_hub_timeouts, describe_hub_refusal
from capcli.progress import Reporter, silence_logger
from capcli.workspace.files import format_size

# Excludes code, pickles, and the exported models that repositories keep in subdirectories.
_DOWNLOAD_PATTERNS: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.jinja", "merges.txt", "*.safetensors"],
    "ignore_patterns": ["*/*"],
}


@dataclass(frozen=True)
class Repository:
    """A transformers model repository. Only its config is guaranteed to be on disk."""

    name: str  # hf:NAME
    directory: Path
    revision: str | None  # Hub commit hash, or None for a local directory
    model_type: str

    @classmethod
    def find(cls, choice: EncoderChoice, revision: str | None = None) -> Repository:
        """Locate the repository of `choice`, downloading only its config."""
        name, directory = choice.encoder, choice.local_weights
        if directory is None and name.removeprefix(HF_PREFIX).startswith((".", "/", "~")):
            raise CapcliError(f"{name} is not a directory. Check the path.")
        with translate_load_errors(name):
            config = directory / "config.json" if directory else _download_config(name, revision)
            model_type = str(json.loads(config.read_bytes()).get("model_type"))
        return cls(name, config.parent, None if directory else config.parent.name, model_type)

    def download(self, reporter: Reporter) -> None:
        """Report the download size, then download the missing files. A full cache works offline."""
        if self.revision is None:
            return
        repository_id, download_bytes = self.name.removeprefix(HF_PREFIX), 0
        download_options = {"revision": self.revision, **_DOWNLOAD_PATTERNS}
        with (
            translate_load_errors(self.name),
            suppress(DryRunError),
        ):  # offline; the cache may be complete
            files = snapshot_download(repository_id, dry_run=True, **download_options)
            download_bytes = sum(file.file_size for file in files if file.will_download)
        if download_bytes:
            reporter.note(
                f"Downloading huggingface.co/{repository_id} ({format_size(download_bytes)}) "
                f"to the cache at {self.directory.parents[2]}."
            )
        with translate_load_errors(
            self.name, show_progress=bool(download_bytes) and sys.stderr.isatty()
        ):
            snapshot_download(repository_id, **download_options)


@contextmanager
def translate_load_errors(name: str, show_progress: bool = False) -> Iterator[None]:
    """Silence transformers and the Hub client, and re-raise their errors as `CapcliError`."""
    from transformers import logging

    clamp_hub_timeouts()
    progress_context = nullcontext() if show_progress else _hide_progress_bars(logging)
    try:
        with silence_logger("transformers"), silence_logger("huggingface_hub"), progress_context:
            yield
    except CapcliError, MemoryError:
        raise
    except Exception as error:  # the Hub client and its HTTP library share no base class
        source = name.removeprefix(HF_PREFIX)
        if hub_message := describe_hub_refusal(error, source):
            raise CapcliError(f"Cannot load {name}. {hub_message}") from error
        if Path(source).expanduser().is_dir():
            advice = "The directory must contain all the files that `save_pretrained` writes."
        else:
            advice = (
                f"To work offline, download the files of huggingface.co/{source}, "
                "and pass their directory with --encoder-weights."
            )
        raise CapcliError(f"Cannot load {name}: {summarize_error(error)} {advice}") from error


def check_no_missing_weights(name: str, missing_keys: list[str]) -> None:
    """Raise `CapcliError` for missing weights, which transformers would initialize randomly."""
    if missing_keys:
        raise CapcliError(
            f"{name} is missing {len(missing_keys)} of its weights, such as {missing_keys[0]}."
        )


def _download_config(name: str, revision: str | None) -> Path:
    repository_id = name.removeprefix(HF_PREFIX)
    if revision := revision or KNOWN_REVISIONS.get(name):
        # A mirror may have different commit hashes. The weights hash is verified in either case.
        with suppress(HfHubHTTPError, LocalEntryNotFoundError):
            return Path(hf_hub_download(repository_id, "config.json", revision=revision))
    return Path(hf_hub_download(repository_id, "config.json"))


@contextmanager
def _hide_progress_bars(logging: Any) -> Iterator[None]:
    previous_hook = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        with disable_progress_bars():
            yield
    finally:
        logging.set_tqdm_hook(previous_hook)
