"""capcli's exception types and message helpers. Each message names the cause and the fix."""

from collections.abc import Collection
from importlib.util import find_spec
from itertools import islice


class CapcliError(Exception):
    """Base class for expected failures: invalid input or an operation that failed."""


class UsageError(CapcliError):
    """An option is out of range or conflicts with another option."""


class ImageError(CapcliError):
    """One image cannot be read. Operations on many images skip it and continue."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path = str(path)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return ImageError, (self.path, self.reason)  # pickled between processes


class DamagedFileError(CapcliError):
    """A file written by capcli is corrupt."""


def check_extra(extra: str, module: str, purpose: object) -> None:
    """Raise `CapcliError` if `module`, which the optional `extra` provides, is not installed."""
    if not find_spec(module):
        raise CapcliError(
            f"{purpose} requires an optional dependency. In the repository, run: "
            f'pip install ".[{extra}]"'
        )


def format_truncated_list(items: Collection[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and append the count of the remainder."""
    names = ", ".join(str(item) for item in islice(items, max_items))
    return names if len(items) <= max_items else f"{names} and {len(items) - max_items:,} more"


def format_flag(name: str) -> str:
    """Convert an option name to its command-line flag: `batch_size` to `--batch-size`."""
    return f"--{name.replace('_', '-')}"


def summarize_error(error: object) -> str:
    """Return a third-party error message as one line, truncated to 300 characters."""
    return " ".join(str(error).split())[:300].rstrip(".") + "."
