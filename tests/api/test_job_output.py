"""`caption --output`: a complete file is replaced only by a complete file."""

import csv
import errno
import json
import os
import stat
from pathlib import Path

import pytest
from fake_predictor import create_files, install_fake_predictor, raise_interrupt

from capcli.outputs.journal import compute_source_key, lock_output

NAMES = [f"{index}.png" for index in range(6)]
COMMAND = "caption", "big", "--output", "a.csv"
OUTPUT, JOURNAL = Path("a.csv"), Path(".a.csv.unfinished")


@pytest.fixture
def predictor(cli, monkeypatch):
    create_files({f"big/{name}": None for name in NAMES})
    return install_fake_predictor(monkeypatch)


@pytest.fixture
def interrupt_job(cli, predictor):
    def run_until(name, *arguments):
        predictor.callbacks[name] = raise_interrupt
        cli(*(arguments or COMMAND), status=130)
        predictor.captioned_names.clear()

    return run_until


def read_rows(path=OUTPUT):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return dict(list(csv.reader(file))[1:])


def build_rows(model_name="model", names=NAMES):
    return {name: f"{model_name} sees {name[0]}" for name in names}


def test_interrupted_rerun_keeps_complete_file_and_resumes(cli, predictor, interrupt_job):
    cli(*COMMAND)
    predictor.model_name = "second"
    for name in ("2.png", "4.png"):
        interrupt_job(name)
        assert read_rows() == build_rows()
    cli(*COMMAND)
    assert predictor.captioned_names == ["4.png", "5.png"]
    assert read_rows() == build_rows("second")
    assert sorted(map(str, Path().iterdir())) == ["a.csv", "big"]


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "xlsx", "parquet"])
def test_finished_job_captions_only_new_or_changed_images(cli, predictor, suffix):
    predictor.model_name = "=modèle"
    command = "caption", "big", "--json", "--output"
    cli(*command, f"a.{suffix}")
    create_files({"big/00.png": None, "big/3.png": None})
    predictor.captioned_names.clear()
    rerun = cli(*command, f"a.{suffix}")
    assert predictor.captioned_names == ["00.png", "3.png"]
    assert rerun.out == cli(*command, f"fresh.{suffix}").out
    state_files = Path(os.environ["XDG_STATE_HOME"]).rglob("*")
    assert not any(b"sees" in path.read_bytes() for path in state_files if path.is_file())


@pytest.mark.parametrize("flags", [["--sample"], ["--count", 2]])
def test_rows_are_not_reused_when_the_file_cannot_reproduce_the_run(cli, predictor, flags):
    for _ in range(2):
        cli(*COMMAND, *flags)
    assert predictor.captioned_names == NAMES * 2


@pytest.mark.parametrize("model_name", ["model", "second"])
def test_subset_of_finished_job_needs_overwrite(cli, predictor, model_name):
    cli(*COMMAND)
    predictor.model_name = model_name
    subset_command = "caption", "big/0.png", "--output", OUTPUT
    assert "add --overwrite" in cli(*subset_command, status=1).err
    assert read_rows() == build_rows() and not JOURNAL.exists()
    cli(*subset_command, "--overwrite")
    assert read_rows() == build_rows(model_name, NAMES[:1])


def test_partial_file_only_grows(cli, predictor, interrupt_job):
    interrupt_job("2.png")
    assert read_rows() == build_rows(names=NAMES[:2])
    interrupt_job("4.png")
    assert read_rows() == build_rows(names=NAMES[:4])
    predictor.model_name = "started by mistake"
    interrupt_job("1.png")
    assert read_rows() == build_rows(names=NAMES[:4])
    predictor.model_name = "model"
    cli(*COMMAND)
    assert predictor.captioned_names == NAMES[4:]


@pytest.mark.parametrize(
    "command",
    [
        ("caption", "big/0.png"),
        ("caption", "big/5.png"),
        ("caption", "--case", "big"),
        ("evaluate", "--predictions", "p.json", "--references", "r.json"),
    ],
)
def test_other_job_is_refused_beside_a_journal(cli, interrupt_job, command):
    create_files(dict.fromkeys(["p.json", "r.json"], '{"1": "a dog", "2": "a cat"}'))
    interrupt_job("3.png")
    before = OUTPUT.read_bytes(), JOURNAL.read_bytes()
    assert "--overwrite" in cli(*command, "--output", OUTPUT, status=1).err
    assert (OUTPUT.read_bytes(), JOURNAL.read_bytes()) == before
    cli(*command, "--output", OUTPUT, "--overwrite")
    assert OUTPUT.read_bytes() != before[0]


def test_job_resumes_after_a_finished_image_is_deleted(cli, predictor, interrupt_job):
    interrupt_job("3.png")
    Path("big/0.png").unlink()
    cli(*COMMAND)
    assert predictor.captioned_names == NAMES[3:]
    assert read_rows() == build_rows(names=NAMES[1:])


@pytest.mark.parametrize("name", ["a.csv", "link.csv"])
def test_concurrent_job_on_the_same_output_is_refused(cli, predictor, name):
    Path("link.csv").symlink_to(OUTPUT)
    with lock_output(OUTPUT):
        result = cli("caption", "big", "--output", name, "--overwrite", status=1)
    assert "Another capcli job" in result.err and not predictor.captioned_names


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_failed_image_does_not_lose_its_row(cli, predictor, flags):
    cli(*COMMAND)
    create_files({"big/2.png": "junk"})
    predictor.model_name = "second"
    assert "would lose its rows for 2.png" in cli(*COMMAND, *flags, status=1).err
    assert read_rows() == build_rows()
    OUTPUT.rename("backup.csv")
    predictor.captioned_names.clear()
    cli(*COMMAND, status=1)
    assert len(read_rows()) == 5 and not predictor.captioned_names


def test_image_that_always_fails_blocks_no_later_job(cli, predictor):
    create_files({"big/bad.png": "junk"})
    cli(*COMMAND, status=1)
    predictor.model_name = "second"
    cli(*COMMAND, status=1)
    assert read_rows() == build_rows("second")
    create_files({"other.png": None})
    result = cli("caption", "other.png", "--output", OUTPUT)
    assert "no longer has rows for 0.png" in result.err


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_output_edited_during_the_job_is_kept(cli, predictor, flags):
    predictor.callbacks["3.png"] = lambda: OUTPUT.write_text("my corrections")
    assert "was modified while" in cli(*COMMAND, *flags, status=1).err
    assert OUTPUT.rename("mine.csv").read_text() == "my corrections"
    cli(*COMMAND)
    assert predictor.captioned_names == NAMES and read_rows() == build_rows()


def test_full_disk_keeps_the_previous_file_and_the_journal(cli, predictor, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli(*COMMAND)
    predictor.model_name = "second"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "Cannot write a.csv: No space left" in cli(*COMMAND, status=1).err
    assert read_rows() == build_rows()
    cli(*COMMAND)
    assert predictor.captioned_names == NAMES * 2 and read_rows() == build_rows("second")


def test_truncated_journal_line_loses_only_that_result(cli, predictor, interrupt_job):
    interrupt_job("3.png")
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-20])
    interrupt_job("4.png")
    cli(*COMMAND)
    assert predictor.captioned_names == NAMES[4:] and read_rows() == build_rows()


def test_journal_without_source_paths_protects_its_output(cli, predictor, interrupt_job):
    """The format of capcli 0.2.0."""
    interrupt_job("2.png")
    entries = [
        [compute_source_key([Path("big", name)]), [None, ["old", -1, False]]] for name in NAMES[:2]
    ]
    JOURNAL.write_text("".join(f"{json.dumps(line)}\n" for line in [{"version": "0"}, *entries]))
    assert "--overwrite" in cli("caption", "big/0.png", "--output", OUTPUT, status=1).err
    interrupt_job("1.png")
    assert len(read_rows()) == 2
    cli(*COMMAND)
    assert read_rows() == build_rows() and not JOURNAL.exists()


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX permissions")
def test_permissions_are_kept_and_apply_to_the_journal(cli, predictor, interrupt_job):
    cli(*COMMAND)
    OUTPUT.chmod(0o600)
    predictor.model_name = "second"
    interrupt_job("2.png")
    assert stat.S_IMODE(JOURNAL.stat().st_mode) == 0o600
    cli(*COMMAND)
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o600
    OUTPUT.chmod(0o444)
    assert "read-only" in cli(*COMMAND, status=1).err
    cli(*COMMAND, "--overwrite")
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o444


def test_symbolic_link_is_written_through_and_hard_link_keeps_its_contents(cli, predictor):
    Path("results").mkdir()
    OUTPUT.symlink_to("results/target.csv")
    cli(*COMMAND)
    Path("backup.csv").hardlink_to("results/target.csv")
    predictor.model_name = "second"
    cli(*COMMAND)
    assert OUTPUT.is_symlink() and read_rows("results/target.csv") == build_rows("second")
    assert read_rows("backup.csv") == build_rows()


@pytest.mark.skipif(os.name != "posix", reason="requires named pipes")
def test_special_file_is_never_replaced(cli, predictor):
    os.mkfifo("pipe")
    OUTPUT.symlink_to("pipe")
    assert "regular file" in cli(*COMMAND, "--overwrite", status=1).err
    assert Path("pipe").is_fifo()
