"""No command overwrites a user's file without --overwrite."""

import os
import shutil
from pathlib import Path

import pytest
from scenes import ENCODER, render_scenes

from capcli.workspace import files

WRITERS = {
    "mine.csv": ("evaluate", "--output", "mine.csv"),
    "mine.html": ("evaluate", "--report", "mine.html"),
    "mine.json": ("caption", "new", "--output", "mine.json"),
    "new/5-0.attention.png": ("caption", "new/5-0.png", "--attention", "new"),
    "scores.html": (
        "evaluate",
        "--predictions",
        "p.json",
        "--references",
        "r.json",
        "--report",
        "scores.html",
    ),
}


@pytest.fixture
def user_files(workspace, tmp_path):
    render_scenes(tmp_path / "new", 2, seed=5)
    for name in ("p.json", "r.json"):
        (tmp_path / name).write_text('{"1": "a dog", "2": "a cat"}')


@pytest.mark.parametrize("name", WRITERS)
def test_only_unmodified_capcli_output_is_replaced(cli, user_files, name):
    target, command = Path(name), WRITERS[name]
    target.write_bytes(user_content := b"image_id,caption\r\n1,mine\r\n")
    assert "--overwrite" in cli(*command, status=1).err
    assert target.read_bytes() == user_content
    cli(*command, "--overwrite")
    cli(*command)
    target.write_bytes(edited := target.read_bytes() + b" ")
    cli(*command, status=1)
    assert target.read_bytes() == edited


def test_export_requires_overwrite_for_existing_file(cli, workspace):
    Path("model.onnx").write_text("mine")
    assert "--overwrite" in cli("export", status=1).err


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_input_file_is_never_replaced(cli, workspace, link):
    cli("evaluate", "--output", "r.json")
    before, name = Path("r.json").read_bytes(), "alias.json" if link else "./r.json"
    if link:
        link("r.json", name)
    command = "evaluate", "--against", "r.json", "--output", name, "--overwrite", "--beam", 1
    assert "is an input" in cli(*command, status=1).err
    assert Path("r.json").read_bytes() == before


@pytest.mark.parametrize("name", ["runs/soft/config.json", "datasets/scenes/dataset.jsonl"])
def test_run_and_dataset_files_are_protected_as_inputs(cli, workspace, name):
    assert "is an input" in cli("evaluate", "-o", workspace / name, "--overwrite", status=1).err


def test_attention_overlays_are_not_inputs_on_rerun(cli, user_files):
    first, second = (cli("caption", "new", "--attention", "new").out for _ in range(2))
    assert first == second


def test_user_files_in_workspace_are_not_replaced(cli, trained, workspace):
    for name in ("datasets/custom/dataset.jsonl", "runs/mine/history.jsonl"):
        (workspace / name).parent.mkdir()
        shutil.copy(trained.images / "captions.csv", workspace / name)
    command = "preprocess", "custom", trained.images / "captions.csv", "--encoder", ENCODER
    assert "--overwrite" in cli(*command, status=1).err
    assert "--overwrite" in cli("train", "scenes", "--name", "mine", status=1).err


def test_unwritable_path_is_rejected_before_captioning(cli, user_files):
    result = cli("caption", "new", "--output", "p.json/out.csv", status=1)
    assert "Cannot write" in result.err and not result.out


def test_atomic_write_retries_after_permission_error(tmp_path, monkeypatch):
    errors, replace = [PermissionError()] * 2, Path.replace

    def replace_locked_file(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_locked_file)
    files.write_atomically(tmp_path / "a", "new")
    assert (tmp_path / "a").read_text() == "new"
