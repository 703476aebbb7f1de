import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from containers import build_parquet_file, build_tar_file
from PIL import Image
from scenes import ENCODER, render_scenes, write_table

from capcli.dataset.dataset_file import Dataset
from capcli.features.store import maintenance
from capcli.workspace.layout import Workspace
from capcli.workspace.run import Run


@pytest.fixture
def preprocess(cli, tmp_path):
    render_scenes(tmp_path / "images", 12, seed=1)

    def run_preprocess(*options, source="images/captions.csv", status=0):
        encoder_flags = "--encoder", ENCODER, "--image-size", 64
        return cli(
            "preprocess", "custom", source, *encoder_flags, "--json", *options, status=status
        )

    return run_preprocess


def get_encoded_and_cached_counts(result):
    return result.json()["encoded"], result.json()["cached"]


def test_image_is_reencoded_only_after_modification(preprocess, tmp_path):
    first = preprocess()
    assert get_encoded_and_cached_counts(first) == (12, 0) and "of disk" in first.err
    shutil.copytree("images", "renamed")
    assert get_encoded_and_cached_counts(
        preprocess("--name", "copy", source="renamed/captions.csv")
    ) == (0, 12)
    Image.effect_noise((9, 9), 60).save("images/1-0.png")
    assert get_encoded_and_cached_counts(preprocess()) == (1, 11)


def test_fully_cached_run_does_not_import_torch(trained, workspace):
    code = (
        "import sys, capcli; result = capcli.preprocess('custom', sys.argv[1], encoder=sys.argv[2],"
        "workspace=sys.argv[3]); print(result.cached, 'torch' in sys.modules)"
    )
    arguments = [trained.images / "captions.csv", ENCODER, workspace]
    assert subprocess.check_output([sys.executable, "-c", code, *arguments]).split() == [
        b"240",
        b"False",
    ]


def test_unreadable_images_are_skipped_and_listed(preprocess, tmp_path):
    (tmp_path / "images/1-0.png").unlink()
    (tmp_path / "images/1-1.png").write_bytes(b"junk")
    result = preprocess().json()
    assert {entry["path"][-7:]: entry["reason"] for entry in result["skipped"]} == {
        "1-0.png": "file not found",
        "1-1.png": "not an image in a known format",
    }
    assert sum(result["images"].values()) == 10


def test_too_many_unreadable_images_fail_before_encoding(preprocess, tmp_path):
    for index in range(8):
        (tmp_path / f"images/1-{index}.png").write_bytes(bytes([index]))
    message = preprocess(status=1).err
    assert "8 of 12 images cannot be read" in message and "Encoding" not in message


def test_wrong_image_directory_fails(preprocess, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "12 of 12" in preprocess("--images", "empty", status=1).err


def test_missing_coco_error_describes_expected_layout(cli):
    message = cli("preprocess", "coco", status=1).err
    assert "annotations/captions_train2017.json" in message and "--download" in message


def test_insufficient_disk_space_fails_before_encoding(preprocess, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert "Free some space" in preprocess(status=1).err


def test_vocabulary_uses_only_train_split(preprocess, tmp_path):
    rows = [
        (f"1-{i}.png", f"{split} word", split)
        for i, split in enumerate(["train", "train", "val", "test"])
    ]
    write_table(tmp_path / "images/captions.csv", [("image", "caption", "split"), *rows])
    assert preprocess("--limit", 1).json()["images"] == {"train": 1, "val": 1, "test": 1}
    dataset = Dataset.load(tmp_path / "capcli-work/datasets/custom/dataset.jsonl")
    assert set(dataset.vocabulary.tokens) == {"train", "word"}


def test_duplicate_id_is_rejected(preprocess, tmp_path):
    write_table(
        tmp_path / "images/captions.csv",
        [("image", "caption", "id"), ("1-0.png", "x", 5), ("1-1.png", "y", 5)],
    )
    assert "assigned to both" in preprocess(status=1).err


def test_changing_dataset_of_existing_run_requires_overwrite(preprocess, cli, workspace):
    before = (workspace / "datasets/scenes/dataset.jsonl").read_bytes()
    message = preprocess("--name", "scenes", status=1).err
    assert "on which soft trained" in message and "Encoding" not in message
    assert (workspace / "datasets/scenes/dataset.jsonl").read_bytes() == before
    preprocess("--name", "scenes", "--overwrite")
    run = Run(workspace / "runs/soft")
    run.write_config(run.read_config().model_copy(update={"finished": False}))
    assert "differs from the one" in cli("train", "--resume", status=1).err


def test_corrupt_shard_is_detected_and_reencoded(preprocess, cli, tmp_path):
    preprocess()
    (shard,) = tmp_path.glob("capcli-work/features/*/*.h5")
    shard.write_bytes(shard.read_bytes()[:20_000])
    assert shard.name in cli("store", "verify", status=1).err
    assert shard.name in cli("train", status=1).err
    assert get_encoded_and_cached_counts(preprocess()) == (12, 0)
    assert cli("store", "verify", "--json").json()["images"] == 12


def test_prune_keeps_features_of_all_workspaces_of_shared_store(
    preprocess, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAPCLI_STORE", str(tmp_path / "store"))
    preprocess()
    preprocess("--workspace", "other", "--limit", 1)
    shutil.rmtree("capcli-work/datasets")
    dry_run = cli("store", "prune", "--json").json()
    assert (list(dry_run["unused"].values()), dry_run["removed"]) == ([9], False)
    (tmp_path / "other").rename("away")
    assert "cannot be reached" in cli("store", "prune", "--yes", status=1).err
    (tmp_path / "away").rename("other")
    cli("store", "prune", "--yes")
    assert cli("store", "verify", "--json").json()["images"] == 3
    assert get_encoded_and_cached_counts(preprocess("--workspace", "other", "--limit", 1)) == (0, 3)


def test_prune_keeps_features_until_run_is_deleted(preprocess, cli):
    preprocess()
    cli("train", "--grid", 1, "--width", 8, "--epochs", 1)
    assert cli("store", "prune", "--json").json()["unused"] == {}
    shutil.rmtree("capcli-work/runs")
    assert list(cli("store", "prune", "--json").json()["unused"].values()) == [12]


def test_korean_table_round_trips_to_submission_files(cli, tmp_path):
    scenes = render_scenes(tmp_path / "slides", 30, seed=2)
    report = "=위 점막에 만성 염증이 관찰됩니다. Ki-67: 15%."
    rows = [(f"S{i:03}", scene.name, report * (i < 27), i // 3) for i, scene in enumerate(scenes)]
    write_table(tmp_path / "reports.csv", [("id", "image", "report", "patient"), *rows])
    options = (
        "--images",
        "slides",
        "--group-by",
        "patient",
        "--encoder",
        ENCODER,
        "--image-size",
        64,
    )
    assert "Using subwords" in cli("preprocess", "custom", "reports.csv", *options).err
    assert (
        cli(
            "train", "--width", 32, "--lr", 0.02, "--epochs", 12, "--patience", 12, "--json"
        ).json()["epochs"]
        == 12
    )
    for name in ("out.csv", "out.json"):
        cli("evaluate", "--split", "unlabelled", "--output", name)
    expected = [{"image_id": f"S{i:03}", "caption": report} for i in (27, 28, 29)]
    assert json.loads((tmp_path / "out.json").read_bytes()) == expected
    assert (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[1] == f"S027,'{report}"


def test_repeated_preprocess_inherits_dataset_options(preprocess, cli):
    first = preprocess("--tokenizer", "subword").json()
    second = cli("preprocess", "custom", "images/captions.csv", "--json")
    assert second.json() == first | {"encoded": 0, "cached": 12}
    assert f"--encoder {ENCODER} --image-size 64" in second.err


def test_summary_shows_column_roles_and_example_row(preprocess, cli, tmp_path):
    rows = [(f"1-{i}.png", "a clear lung", "check this", f"P{i // 2}") for i in range(12)]
    write_table(tmp_path / "images/t.csv", [("image", "findings", "comment", "patient"), *rows])
    encoder_flags = "--encoder", ENCODER, "--image-size", 64
    result = cli("preprocess", "custom", "images/t.csv", *encoder_flags)
    for text in (result.out, result.err.partition("Encoding")[0]):
        assert "caption = findings" in text and re.search("Not used:? +comment", text)
        assert "image '1-0.png'" in text and "'a clear lung'" in text
    assert "12 images into 6 groups by patient" in result.err


def test_ignored_frames_are_reported(preprocess):
    first, second = (Image.effect_noise((9, 9), sigma) for sigma in (30, 60))
    first.save("images/1-0.png", "TIFF", save_all=True, append_images=[second])
    assert "first frame of 1-0.png" in preprocess().err


def test_na_caption_marks_row_as_unlabeled(preprocess, tmp_path):
    texts = ["NA", "#N/A", "None", *["a shape"] * 9]
    rows = [(f"1-{i}.png", text) for i, text in enumerate(texts)]
    write_table(tmp_path / "images/captions.csv", [("image", "caption"), *rows])
    result = preprocess()
    assert result.json()["images"]["unlabelled"] == 2 and "'#N/A' (1-1.png)" in result.err


@pytest.mark.parametrize("caption", ["", "NA"])
def test_table_without_captions_is_rejected(preprocess, tmp_path, caption):
    write_table(tmp_path / "images/captions.csv", [("image", "caption"), ("1-0.png", caption)])
    assert "has no captions" in preprocess(status=1).err


def test_submission_has_one_row_per_id(cli, trained, workspace):
    rows = [(f"S{i}", trained.scenes[i // 2].name) for i in range(4)]
    write_table(workspace.parent / "test.csv", [("id", "image"), *rows])
    cli("preprocess", "custom", "test.csv", "--images", trained.images, "--encoder", ENCODER)
    cli("evaluate", "--output", "out.json")
    assert json.loads((workspace.parent / "out.json").read_bytes()) == [
        {"image_id": f"S{i}", "caption": trained.scenes[i // 2].caption} for i in range(4)
    ]


def test_prune_keeps_features_of_running_or_interrupted_preprocess(preprocess, cli, monkeypatch):
    def prune_then_interrupt(*_):
        workspace = Workspace()
        assert maintenance.prune_store(workspace, maintenance.plan_prune(workspace)) == 0
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Dataset, "save", prune_then_interrupt)
        preprocess(status=130)
    assert "unfinished" in cli("store", "prune", "--yes").err
    assert get_encoded_and_cached_counts(preprocess()) == (0, 12)
    shutil.rmtree("capcli-work/datasets")
    assert list(cli("store", "prune", "--json").json()["unused"].values()) == [12]


def test_prune_keeps_features_used_after_planning(preprocess, cli):
    preprocess()
    shutil.rmtree("capcli-work/datasets")
    plan = maintenance.plan_prune(Workspace())
    assert get_encoded_and_cached_counts(preprocess()) == (0, 12) and plan.count_bytes() > 0
    maintenance.prune_store(Workspace(), plan)
    assert cli("store", "verify", "--json").json()["images"] == 12


def test_prune_keeps_features_of_moved_workspace(preprocess, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPCLI_STORE", str(tmp_path / "store"))
    preprocess()
    (tmp_path / "capcli-work").rename("moved")
    preprocess("--limit", 1)  # creates a new workspace at the old path
    assert "capcli info --workspace" in cli("store", "prune", "--yes", status=1).err
    cli("info", "--workspace", "moved")
    cli("store", "prune", "--yes")
    assert cli("store", "verify", "--json").json()["images"] == 12


@pytest.mark.parametrize("container_format", ["parquet", "tar"])
def test_container_images_give_same_dataset_and_remain_readable(
    cli, trained, workspace, tmp_path, container_format
):
    files = {scene: (trained.images / scene.name).read_bytes() for scene in trained.scenes}
    if container_format == "parquet":
        rows = [
            {"image": {"bytes": contents, "path": scene.name}, "text": scene.caption}
            for scene, contents in files.items()
        ]
        data = build_parquet_file(rows, row_group_size=100)
    else:
        data = build_tar_file(
            {scene.name: contents for scene, contents in files.items()}
            | {f"{scene.name[:-3]}txt": scene.caption for scene in files}
        )
    (tmp_path / f"all.{container_format}").write_bytes(data)
    summary = cli(
        "preprocess", "custom", f"all.{container_format}", "--name", "scenes", "--json"
    ).json()
    assert summary["encoded"] == 0  # a changed dataset would also have required --overwrite
    cli("evaluate", "--report", "report.html")
    assert "Image not found" not in (tmp_path / "report.html").read_text()
    cli("train", "--image-size", 32, "--epochs", 1, "--width", 8, "--name", "small")
    cli("train", "--from", "small", "--finetune-encoder", "--epochs", 1)
    first = cli("caption", f"all.{container_format}", "-m", "soft").out.splitlines()[0]
    assert first == "\t".join(trained.scenes[0][:2])
