"""Subprocesses that are killed, run out of disk space, or use one store concurrently."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from processes import FORKSERVER_CONTEXT
from scenes import ENCODER, render_scenes

from capcli.cli.app import main
from capcli.dataset.dataset_file import Dataset
from capcli.features.store import features
from capcli.features.store.maintenance import verify_store
from capcli.models.model_file import Model
from capcli.models.tensor_file import read_tensors
from capcli.progress import SILENT
from capcli.training import loop

TRAIN = "train", "--decoder", "hard", "--width", 16, "--epochs", 3, "--scheduled-sampling", 0.2
PREPROCESS = (
    "preprocess",
    "custom",
    "images/captions.csv",
    "--encoder",
    ENCODER,
    "--image-size",
    128,
)


def run_cli(directory, arguments, max_file_bytes):
    os.chdir(directory)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    # With continuous writes, most signals arrive during a write.
    loop.CHECKPOINT_INTERVAL_SECONDS = features.SHARD_FLUSH_SECONDS = 0
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv = ["capcli", *map(str, arguments)]
    try:
        main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # multiprocessing would report it as status 1


def start_process(directory, *arguments, max_file_bytes=None):
    process = FORKSERVER_CONTEXT.Process(
        target=run_cli, args=(directory, arguments, max_file_bytes)
    )
    process.start()
    return process


def wait_for_exit(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        pytest.fail("The process did not exit within 120 seconds.")
    return process.exitcode


def signal_after_progress(process, get_progress, rng):
    """Send SIGKILL or SIGINT at a random time after progress. Return whether it ended the job."""
    before = get_progress()
    while process.is_alive() and get_progress() == before:
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.1))
    signal_number = rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT])
    with suppress(ProcessLookupError):
        if process.is_alive():
            os.kill(process.pid, signal_number)
    assert wait_for_exit(process) in (0, -signal_number if signal_number == signal.SIGKILL else 130)
    return process.exitcode != 0


def read_features(workspace):
    dataset = Dataset.load(workspace / "datasets/custom/dataset.jsonl")
    feature_set = features.FeatureSet(workspace / "features", dataset.header.recipes[0])
    return np.stack([feature_set.read(record.key).rows for record in dataset.records])


def test_repeatedly_killed_run_resumes_to_identical_weights(workspace):
    directory, rng, kill_count = workspace.parent, random.Random(0), 0
    checkpoint_path = workspace / "runs/killed/state.safetensors"
    reference_process = start_process(directory, *TRAIN, "--name", "reference")
    for attempt in range(12):
        process = start_process(
            directory, *TRAIN, "--name", "killed", *["--resume"] * bool(attempt)
        )
        kill_count += signal_after_progress(
            process, lambda: checkpoint_path.exists() and checkpoint_path.stat().st_mtime_ns, rng
        )
        read_tensors(checkpoint_path, "state")
    assert (
        wait_for_exit(start_process(directory, "train", "--name", "killed", "--resume"))
        == wait_for_exit(reference_process)
        == 0
    )
    assert kill_count >= 5
    for file_kind in ("state", "model"):
        actual, expected = (
            read_tensors(workspace / f"runs/{run_name}/{file_kind}.safetensors", file_kind)[1]
            for run_name in ("killed", "reference")
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_sigint_during_training_exits_with_130_and_no_traceback(workspace):
    arguments = [sys.executable, "-m", "capcli", "train", "--width", "16", "--epochs", "1000"]
    with subprocess.Popen(
        [*arguments, "--name", "interrupted"],
        cwd=workspace.parent,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any(line.startswith("Epoch") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in stderr


def test_repeatedly_killed_preprocess_keeps_stored_features(tmp_path):
    render_scenes(tmp_path / "images", 120)
    store, rng, stored_counts = tmp_path / "capcli-work/features", random.Random(0), [0]
    reference_process = start_process(tmp_path, *PREPROCESS, "--workspace", "reference")
    for _ in range(6):
        signal_after_progress(
            start_process(tmp_path, *PREPROCESS), lambda: len(list(store.glob("*/*.h5"))), rng
        )
        verification = verify_store(store, SILENT)
        assert not verification.damaged
        stored_counts.append(verification.images)
    assert stored_counts == sorted(stored_counts) and any(
        0 < count < 120 for count in stored_counts
    )
    assert (
        wait_for_exit(start_process(tmp_path, *PREPROCESS)) == wait_for_exit(reference_process) == 0
    )
    assert verify_store(store, SILENT).images == 120
    np.testing.assert_allclose(
        read_features(tmp_path / "capcli-work"),
        read_features(tmp_path / "reference"),
        atol=0.1,
        rtol=0.05,
    )


@pytest.mark.parametrize(
    "arguments", [PREPROCESS, (*TRAIN, "--name", "x")], ids=["preprocess", "train"]
)
def test_full_disk_fails_without_partial_files(workspace, arguments, cli):
    render_scenes(workspace.parent / "images", 8, seed=3)
    assert wait_for_exit(start_process(workspace.parent, *arguments, max_file_bytes=10_000)) == 1
    assert not list(workspace.rglob("*.partial"))
    cli("store", "verify")
    cli(*arguments, *["--resume"] * (arguments[0] == "train"))


def test_concurrent_preprocess_and_train_share_store(workspace):
    directory = workspace.parent
    render_scenes(directory / "images", 24, seed=4)
    processes = [
        start_process(directory, *PREPROCESS[:-2], "--name", name)
        for name in ("custom", "duplicate")
    ]
    processes.append(start_process(directory, *TRAIN, "scenes", "--name", "x"))
    assert [wait_for_exit(process) for process in processes] == [0, 0, 0]
    assert not verify_store(workspace / "features", SILENT).damaged
    assert len(read_features(workspace)) == 24
    assert Model.load(workspace / "runs/x/model.safetensors").header.dataset == "scenes"
