"""Exit statuses and error messages of the CLI process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from capcli.workspace.layout import Workspace


def run_store_verify(directory, stdout):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    return subprocess.run(
        [sys.executable, "-m", "capcli", "store", "verify"],
        cwd=directory,
        env=environment,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_failed_write_to_stdout_is_reported(tmp_path):
    with Path("/dev/full").open("w") as full_device:
        result = run_store_verify(tmp_path, full_device)
    assert result.returncode == 1
    assert result.stderr == "Error: Cannot write to stdout: No space left on device.\n"


def test_closed_pipe_exits_silently(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        result = run_store_verify(tmp_path, pipe)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.fixture
def inject_error(monkeypatch):
    def inject(error):
        def raise_error(*_, **__):
            raise error

        monkeypatch.setattr(Workspace, "__init__", raise_error)

    return inject


@pytest.mark.parametrize("message", ["CUDA error: device-side assert", "out of memory", "a bug"])
def test_debug_variable_preserves_traceback(cli, monkeypatch, inject_error, message):
    inject_error(RuntimeError(message))
    monkeypatch.setenv("CAPCLI_DEBUG", "1")
    with pytest.raises(RuntimeError, match=message):
        cli("info")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["info"], ""),
        (["preprocess", "coco"], " Lower --image-size or --limit."),
        (["train"], " Lower --batch-size or --image-size."),
    ],
)
def test_out_of_memory_advises_only_flags_of_command(cli, inject_error, command, advice):
    inject_error(MemoryError())
    assert cli(*command, status=1).err == f"Error: Out of memory.{advice}\n"
