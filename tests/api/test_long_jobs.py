"""`caption` on many images: resuming, sidecars, stdin and out-of-distribution detection."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scenes import render_scenes

from capcli.cli import caption as caption_command
from capcli.inference.predictor import Predictor


@pytest.fixture
def photos(trained, workspace, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for scene in trained.scenes[:6]:
        shutil.copy(trained.images / scene.name, directory)
    return directory


@pytest.fixture
def captioned_names(monkeypatch):
    """The names of the images passed to `Predictor.predict`."""
    names, predict = [], Predictor.predict

    def record_and_predict(self, queries, *arguments):
        queries = list(queries)
        names.extend(query.image[0].name for query in queries)
        return predict(self, queries, *arguments)

    monkeypatch.setattr(Predictor, "predict", record_and_predict)
    return names


def interrupt_at_fourth_result(cli, monkeypatch, *arguments):
    remaining_results = iter(range(3))

    def show_or_interrupt(*_):
        if next(remaining_results, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(caption_command, "_show_result", show_or_interrupt)
        cli(*arguments, status=130)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "xlsx", "parquet"])
def test_interrupted_job_writes_partial_output_and_resumes(
    cli, photos, captioned_names, monkeypatch, suffix
):
    expected_output = cli("caption", "photos", "-o", "whole.json").out
    arguments = ("caption", "photos", "-o", f"out.{suffix}")
    score_arguments = (
        "evaluate",
        "--predictions",
        f"out.{suffix}",
        "--references",
        "whole.json",
        "--json",
    )
    interrupt_at_fourth_result(cli, monkeypatch, *arguments)
    assert cli(*score_arguments, "--subset").json()["images"] == 3
    captioned_names.clear()
    assert cli(*arguments).out == expected_output and len(captioned_names) == 3
    assert cli(*score_arguments).json()["scores"]["ROUGE-L"] == pytest.approx(100)
    assert not list(photos.parent.glob(".*unfinished"))


def test_results_are_not_reused_after_settings_model_or_file_change(
    cli, photos, captioned_names, monkeypatch
):
    arguments = ("caption", "photos", "-o", "out.csv", "-m")
    for changed_arguments in (["soft", "--beam", 1], ["soft", "-m", "soft"]):
        interrupt_at_fourth_result(cli, monkeypatch, *arguments, "soft")
        captioned_names.clear()
        assert (
            "job restarts" in cli(*arguments, *changed_arguments).err and len(captioned_names) == 6
        )
    interrupt_at_fourth_result(cli, monkeypatch, *arguments, "soft")
    shutil.copy(photos / "0-5.png", photos / "0-0.png")
    captioned_names.clear()
    cli(*arguments, "soft")
    assert captioned_names == ["0-0.png", "0-3.png", "0-4.png", "0-5.png"]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_killed_job_resumes_from_truncated_journal(cli, workspace, tmp_path):
    scenes = render_scenes(tmp_path / "new", 130, seed=3)
    arguments = ["caption", "new", "-o", "out.jsonl"]
    with subprocess.Popen(
        [sys.executable, "-m", "capcli", *arguments], stdout=subprocess.PIPE
    ) as job:
        for _ in range(5):
            job.stdout.readline()
        os.kill(job.pid, signal.SIGKILL)
    with next(tmp_path.glob(".*unfinished")).open("a") as journal:
        journal.write('["cut sho')
    assert "Resuming out.jsonl" in cli(*arguments).err
    ids = [json.loads(line)["image_id"] for line in (tmp_path / "out.jsonl").open()]
    assert ids == sorted(scene.name for scene in scenes)


def test_existing_sidecars_are_kept(cli, trained, photos, captioned_names):
    (photos / "0-0.txt").write_text("my own")
    assert "0-0.txt" in cli("caption", "photos", "--sidecars").err and len(captioned_names) == 5
    texts = [path.read_text() for path in sorted(photos.glob("*.txt"))]
    assert texts == ["my own", *(f"{scene.caption}\n" for scene in trained.scenes[1:6])]
    shutil.copy(photos / "0-1.png", photos / "0-1.jpg")
    assert "would share 0-1.txt" in cli("caption", "photos", "--sidecars", status=1).err


def test_stdin_accepts_image_or_path_list(cli, trained, photos, monkeypatch):
    def run_with_stdin(data, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("caption", "-", **options)

    assert run_with_stdin((photos / "0-0.png").read_bytes()).out == f"{trained.scenes[0].caption}\n"
    expected = cli("caption", "photos/0-1.png", "photos/0-2.png").out
    for separator in (b"\n", b"\r\n", b"\0"):
        assert (
            run_with_stdin(b"photos/0-1.png" + separator + b"photos/0-2.png" + separator).out
            == expected
        )
    assert "neither" in run_with_stdin(b"\x01\x02", status=1).err


def test_out_of_distribution_image_is_flagged(cli, workspace, tmp_path):
    render_scenes(tmp_path / "new", 20, seed=4)
    ood_flags = [
        json.loads(line)["unfamiliar"] for line in cli("caption", "new", "--json").out.splitlines()
    ]
    assert ood_flags.count(False) >= 15
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 20, 3), np.uint8)).save(
        "noise.png"
    )
    result = cli("caption", "noise.png", "--json")
    assert result.json()["unfamiliar"] and "unlike the model's training images" in result.err
