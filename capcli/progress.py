"""The progress reporting interface between library code and its caller."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class Reporter:
    """Receiver of messages and progress. It discards them; subclass it to display or log them."""

    def note(self, text: str) -> None:
        """Report `text`, a message about an automatic decision or a warning."""

    @contextmanager
    def task(self, label: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Track a long-running operation for the duration of the context.

        Args:
            label: Description of the operation.
            total: Total number of work units, or None if it is unknown.

        Yields:
            A callback that takes the number of units completed since its previous call.
        """
        yield lambda unit_count: None

    def status(self, text: str) -> None:
        """Show `text`, such as the current loss, beside the current task until the next call."""

    def epoch(self, entry: Mapping[str, Any]) -> None:
        """Report a completed epoch. `entry` is its line in the run's history.jsonl."""


SILENT = Reporter()


@contextmanager
def silence_logger(library: str) -> Iterator[None]:
    """Set the logger named `library` to ERROR level, and restore its previous level on exit."""
    logger = logging.getLogger(library)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
