"""Prints results to stdout, and progress, notes and errors to stderr. Text is never markup."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from capcli.errors import format_truncated_list
from capcli.progress import Reporter

_LOG_INTERVAL_SECONDS = 20
# Control characters, bidirectional overrides, and surrogate escapes of undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_stderr = Console(stderr=True, soft_wrap=True)


def escape_unprintable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def show_error(error: object) -> None:
    lines = "\n".join(map(escape_unprintable, str(error).split("\n")))
    _stderr.print(Text.assemble(("Error: ", "bold red"), lines))


def format_truncation_note(subject: str) -> str:
    return f"{subject} reached the length limit and may be truncated. Increase --max-length."


def format_ood_note(names: Sequence[object], total: int) -> str:
    if total == 1:
        return (
            f"{names[0]} is out-of-distribution (unlike the model's training images), "
            "so its text is likely wrong."
        )
    return (
        f"{len(names):,} of {total:,} images are out-of-distribution (unlike the model's training "
        f"images), so their texts are likely wrong: {format_truncated_list(names, 3)}. "
        "About 5% of in-distribution images are flagged too."
    )


def show_command(line: str) -> None:
    _stderr.print(Text(f"\n$ {escape_unprintable(line)}", "bold"))


def show_json(value: Any) -> None:
    fields = asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
    print(json.dumps(fields, default=str), flush=True)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", text_columns: int = 1
) -> None:
    """Print a table. The first `text_columns` columns are left-aligned, the rest right-aligned."""
    columns = [
        Column(
            Text(escape_unprintable(name)),
            justify="left" if i < text_columns else "right",
            overflow="fold",
        )
        for i, name in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(
            *(
                Text(f"{cell:,}" if isinstance(cell, int) else escape_unprintable(cell))
                for cell in row
            )
        )
    console = Console(width=None if sys.stdout.isatty() else 200)
    if title:
        console.print(Text(escape_unprintable(title), "bold"))
    console.print(table)
    console.print()


def show_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {escape_unprintable(value)}")


class ConsoleReporter(Reporter):
    """Shows progress bars on a terminal, and periodic log lines otherwise."""

    _status = ""

    def status(self, text: str) -> None:
        self._status = text

    def note(self, text: str) -> None:
        _stderr.print(Text(escape_unprintable(text)))

    @contextmanager
    def task(self, label: str, total: int | None) -> Iterator[Callable[[int], None]]:
        if not _stderr.is_terminal:
            yield self._create_progress_logger(label, total)
            return
        from rich import progress

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=_stderr,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        ) as bar:
            task = bar.add_task(label, total=total, status="")
            yield lambda increment: bar.update(task, advance=increment, status=self._status)

    def epoch(self, entry: Mapping[str, Any]) -> None:
        scores, objective = entry["validation"], "reward" if "reward" in entry else "loss"
        formatted_scores = [
            f"{name} {scores[name]:5.1f}"
            for name in ("BLEU-4", "CIDEr-D", "accuracy")
            if scores.get(name) is not None
        ]
        self.note(
            f"Epoch {entry['epoch']:>2}  {objective} {entry[objective]:.3f}  "
            f"{'  '.join(formatted_scores)}  "
            f"gradient {entry['gradient_norm']:.2f}  {entry['train_seconds']:.0f} s"
        )

    def _create_progress_logger(self, label: str, total: int | None) -> Callable[[int], None]:
        start_time = last_log_time = time.monotonic()
        completed_count = 0

        def advance(increment: int) -> None:
            nonlocal completed_count, last_log_time
            completed_count += increment
            if (
                (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS
                and completed_count
                and total
            ):
                remaining = timedelta(
                    seconds=round(
                        (now - start_time) * max(0, total - completed_count) / completed_count
                    )
                )
                self.note(f"{label}: {completed_count:,} of {total:,}, ETA {remaining}")
                last_log_time = now

        return advance
