"""Timing helpers. Each side of a comparison runs in a new process, since a warm heap is faster."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

BENCHMARK_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    output: str

    @property
    def json(self) -> dict:
        return json.loads(self.output.splitlines()[-1])


def run_python(*arguments: object, rounds: int = 1) -> TimedRun:
    """Run Python `rounds` times, and return the run with the median time."""
    results = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(f"{arguments} failed:\n{process.stderr}")
        results.append(TimedRun(time.perf_counter() - start_time, process.stdout))
    return sorted(results, key=lambda result: result.seconds)[rounds // 2]


def run_capcli(*arguments: object, rounds: int = 1) -> TimedRun:
    return run_python("-m", "capcli", *arguments, rounds=rounds)


def disable_shared_store():
    """Return a context in which each workspace starts with no features."""
    return mock.patch.dict(os.environ, CAPCLI_STORE="")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


def print_durations(work: str, value: float, baseline: str, baseline_value: float) -> None:
    print_row(
        work,
        f"{value:.2f} s",
        f"{baseline}: {baseline_value:.2f} s",
        f"{baseline_value / value:.2f}x",
    )


def print_rates(work: str, value: float, baseline: str, baseline_value: float) -> None:
    print_row(
        work,
        f"{value:,.0f} /s",
        f"{baseline}: {baseline_value:,.1f} /s",
        f"{value / baseline_value:.1f}x",
    )
