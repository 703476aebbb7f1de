"""Distributed execution with two gloo processes on the loopback interface."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import FORKSERVER_CONTEXT
from safetensors.torch import load_file
from scenes import ENCODER, render_scenes
from toy_models import build_toy_decoder

import capcli
from capcli.config.training import Schedule
from capcli.dataset.records import Record, View
from capcli.features.store.features import FeatureSet, list_stored_recipes
from capcli.models.inputs import Inputs
from capcli.models.model_file import Model
from capcli.runtime.device import Runtime
from capcli.runtime.process_group import SINGLE_PROCESS, init_process_group
from capcli.text.vocabulary import WordVocabulary
from capcli.training.loader import TrainingSet
from capcli.training.objectives.cross_entropy import CrossEntropy
from capcli.training.step import TrainStep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds workers through /proc")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_as_rank(rank, port, directory, function):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.chdir(directory)
    torch.set_num_threads(1)
    try:
        result = function()
    except capcli.CapcliError as error:
        result = str(error)
    torch.save(result, f"rank-{rank}.pt")


def run_on_two_ranks(directory, function):
    port = find_free_port()
    processes = [
        FORKSERVER_CONTEXT.Process(target=run_as_rank, args=(rank, port, directory, function))
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    return [torch.load(directory / f"rank-{rank}.pt", weights_only=False) for rank in (0, 1)]


def compute_gradients(process_group):
    """Return the gradients of an unevenly split batch, and of one that leaves a rank empty."""
    texts = [("a b c a", "b"), ("c",), ("a a", "b c", "c c b")]
    records = [
        Record(i, (View(Path(), str(i)),), "train", captions) for i, captions in enumerate(texts)
    ]
    training_set = TrainingSet(records, WordVocabulary(tokens=("a", "b", "c")))
    grids = np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float16)

    def load_inputs(batch_records, prompt):
        return Inputs(torch.from_numpy(grids[[record.id for record in batch_records]]))

    schedule = Schedule(lr=1e-9, clip=1e9)
    objective = CrossEntropy(build_toy_decoder("soft", doubly_stochastic=0.3), schedule)
    train_step, batch_gradients = (
        TrainStep(objective, schedule, Runtime.select("auto", "fp32"), process_group),
        [],
    )
    for item_indices in ([0, 1, 2], [2]):
        batch = training_set.build_batch(np.array(item_indices), load_inputs, process_group)
        train_step(batch.map(lambda tensor: tensor.to(train_step.parameters[0].device)), 0.5)
        batch_gradients.append([weight.grad.cpu().clone() for weight in train_step.parameters])
    return batch_gradients


def compute_distributed_gradients():
    with init_process_group("") as process_group:
        return compute_gradients(process_group)


def test_distributed_gradients_match_single_process(tmp_path):
    for actual in run_on_two_ranks(tmp_path, compute_distributed_gradients):
        torch.testing.assert_close(actual, compute_gradients(SINGLE_PROCESS), atol=1e-5, rtol=1e-4)


def run_all_phases():
    prepared = capcli.preprocess("custom", "captions.csv", encoder=ENCODER, image_size=64)
    capcli.train(name="first", decoder="hard", width=16, epochs=2)
    warm_start_options = {"objective": "scst", "finetune_encoder": True, "epochs": 1}
    last = capcli.train(name="last", start_from="first", precision="fp32", **warm_start_options)
    return prepared, last


def test_ranks_partition_work_without_double_counting(tmp_path):
    render_scenes(tmp_path, 61)
    (prepared, last), (_, other_rank_result) = run_on_two_ranks(tmp_path, run_all_phases)
    store = tmp_path / "capcli-work/features"
    shards = FeatureSet(store, list_stored_recipes(store)[0]).shards
    assert prepared.encoded == 61 and sorted(len(shard.keys) for shard in shards) == [30, 31]
    assert last.best == other_rank_result.best
    history = json.loads((tmp_path / last.model).with_name("history.jsonl").read_text())
    assert history["captions"] == prepared.captions["train"]
    single_process = capcli.evaluate(split="val", beam=1, precision="fp32", workspace=store.parent)
    assert single_process.scores == pytest.approx(last.best)


def train_adapters():
    capcli.preprocess("custom", "captions.csv", encoder="hf:tiny", precision="fp32")
    return capcli.train(start_from="hf:tiny", epochs=2, batch_size=6, lr=0.01, precision="fp32")


def test_distributed_adapters_match_single_process(tmp_path, tiny_vlm, monkeypatch):
    render_scenes(tmp_path, 30)
    shutil.copytree(tiny_vlm, tmp_path / "tiny")
    distributed, _ = run_on_two_ranks(tmp_path, train_adapters)
    monkeypatch.chdir(tmp_path)
    single_process = train_adapters()
    assert distributed.run != single_process.run and single_process.best_epoch == 2
    weights = load_file(distributed.model), load_file(single_process.model)
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-2)


def get_process_group_timeout():
    with init_process_group(""):
        return torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout


def test_process_group_timeout_allows_long_downloads(tmp_path):
    assert min(run_on_two_ranks(tmp_path, get_process_group_timeout)).days >= 1


def train_with_existing_run_name():
    return capcli.train(name="soft")


def test_error_on_one_rank_is_raised_on_all(workspace):
    assert all(
        "exists" in message
        for message in run_on_two_ranks(workspace.parent, train_with_existing_run_name)
    )


def test_killed_worker_fails_job_and_run_resumes(cli, workspace):
    def start_node(rank):
        launcher = sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", rank
        rendezvous_flags = "--master-addr", "127.0.0.1", "--master-port", port
        command = (
            "-m",
            "capcli",
            "train",
            "--name",
            "x",
            "--width",
            16,
            "--epochs",
            12,
            "--patience",
            12,
        )
        return subprocess.Popen(
            list(map(str, (*launcher, *rendezvous_flags, *command, "--device", "cpu"))),
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )

    port, model_path = find_free_port(), workspace / "runs/x/model.safetensors"
    nodes = [start_node(0), start_node(1)]
    try:
        while not model_path.exists():
            assert nodes[0].poll() is None, nodes[0].stderr.read()
            time.sleep(0.02)
        (worker_pid,) = (
            Path(f"/proc/{nodes[1].pid}/task/{nodes[1].pid}/children").read_text().split()
        )
        os.kill(int(worker_pid), signal.SIGKILL)
        messages = [process.communicate(timeout=60)[1] for process in nodes]
    finally:
        for process in nodes:
            process.terminate()
    assert all(process.returncode for process in nodes) and "Add --resume" in messages[0]
    assert cli("train", "--resume", "--json").json()["epochs"] == 12
    assert Model.load(model_path).header.config.width == 16
