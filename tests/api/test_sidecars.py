"""`caption --sidecars` and the sidecar reader: user text takes precedence over generated text."""

import json
from pathlib import Path

import pytest
from fake_predictor import create_files, install_fake_predictor
from PIL import Image
from recording_reporter import RecordingReporter

from capcli.annotations.datasets.custom import read_custom
from capcli.annotations.source import Source

COMMAND = "caption", "set", "--sidecars"


@pytest.fixture
def predictor(cli, monkeypatch):
    create_files({"set/a.jpg": None, "set/b.jpg": None})
    return install_fake_predictor(monkeypatch)


def read_texts(directory="set"):
    paths = (
        path for path in Path(directory).rglob("*") if path.suffix.lower() in (".txt", ".caption")
    )
    return {path.relative_to(directory).as_posix(): path.read_text().strip() for path in paths}


def read_dataset(directory="set"):
    """Return the captions that `preprocess custom` reads, by file name, and its notes."""
    notes = RecordingReporter()
    records = read_custom(Source(path=Path(directory), reporter=notes))
    return {record.image.name: " | ".join(record.captions) for record in records}, " ".join(notes)


def test_overwrite_never_replaces_sidecars(cli, predictor):
    create_files({"set/a.txt": "my text", "o.csv": "my table"})
    cli(*COMMAND, "--output", "o.csv", "--overwrite")
    assert read_texts() == {"a.txt": "my text", "b.txt": "model sees b"}
    assert "a.jpg,my text" in Path("o.csv").read_text()
    assert predictor.captioned_names == ["b.jpg"]
    assert "needs --sidecars" in cli("caption", "set", "--overwrite-sidecars", status=2).err


@pytest.mark.parametrize("name", ["a.txt", "a.caption", "a.jpg.txt", "A.TXT"])
def test_writer_and_reader_agree_on_sidecar_names(cli, predictor, name):
    create_files({f"set/{name}": "my text"})
    assert "--overwrite-sidecars" in cli(*COMMAND).err
    assert read_texts() == {name: "my text", "b.txt": "model sees b"}
    assert read_dataset()[0] == {"a.jpg": "my text", "b.jpg": "model sees b"}
    cli(*COMMAND, "--overwrite-sidecars")
    assert read_texts() == {name: "model sees a", "b.txt": "model sees b"}


@pytest.mark.parametrize("name", ["a.caption", "a.jpg.txt"])
def test_reader_prefers_names_that_capcli_never_creates(predictor, name):
    create_files({"set/a.txt": "generated", f"set/{name}": "my text"})
    captions, notes = read_dataset()
    assert captions["a.jpg"] == "my text" and f"{name} and a.txt" in notes


def test_sidecar_of_another_image_is_not_matched_by_letter_case(cli, predictor):
    create_files({"set/A.png": None, "set/a.txt": "my text"})
    if Path("set/A.txt").exists():
        pytest.skip("requires a case-sensitive file system")
    cli(*COMMAND)
    assert read_dataset()[0]["A.png"] == "model sees A"


def test_empty_sidecar_is_filled_and_reported(cli, predictor):
    create_files({"set/a.caption": "\ufeff\n", "set/b.caption": "", "set/b.txt": "my text"})
    assert "empty sidecars a.caption" in cli(*COMMAND).err
    assert read_dataset()[0] == {"a.jpg": "model sees a", "b.jpg": "my text"}


@pytest.mark.parametrize("name", ["b.txt", "b.caption"])
@pytest.mark.parametrize("flags", [[], ["--overwrite-sidecars"]])
def test_sidecar_saved_during_the_job_is_kept(cli, predictor, name, flags):
    create_files({"set/b.txt": "previous"} if flags else {})
    predictor.callbacks["a.jpg"] = lambda: create_files({f"set/{name}": "my text"})
    cli(*COMMAND, *flags, "--output", "o.csv")
    assert read_dataset()[0]["b.jpg"] == "my text"
    assert "b.jpg,my text" in Path("o.csv").read_text()


def test_output_holds_the_edited_sidecar(cli, predictor):
    command = *COMMAND, "--output", "set/metadata.jsonl", "--json"
    cli(*command)
    create_files({"set/a.txt": "my text\n"})
    first_line = json.loads(cli(*command).out.splitlines()[0])
    assert (first_line["caption"], first_line["log_prob"]) == ("my text", None)
    assert "my text" in Path("set/metadata.jsonl").read_text()
    assert read_dataset() == ({"a.jpg": "my text", "b.jpg": "model sees b"}, "")
    cli("caption", "set", "--output", "set/metadata.jsonl")
    assert "model sees a" in Path("set/metadata.jsonl").read_text()
    captions, notes = read_dataset()
    assert captions["a.jpg"] == "my text" and "disagree for a.jpg" in notes


def test_output_does_not_merge_the_captions_of_a_multiline_sidecar(cli, predictor):
    create_files({"set/a.txt": "a dog\none dog\n"})
    cli(*COMMAND, "--output", "set/metadata.jsonl")
    assert read_dataset()[0]["a.jpg"] == "a dog | one dog"


@pytest.mark.parametrize("table", ["set/metadata.jsonl", "set/captions.csv"])
def test_edits_in_both_the_table_and_a_sidecar_are_read(cli, predictor, table):
    cli(*COMMAND, "--output", table)
    edited_table = Path(table).read_text().replace("model sees a", "from my table")
    create_files({table: edited_table, "set/b.txt": "from my sidecar"})
    captions, notes = read_dataset()
    assert captions == {"a.jpg": "from my table", "b.jpg": "from my sidecar"}
    assert "disagree for a.jpg" in notes and "disagree for b.jpg" in notes


def test_generated_sidecars_do_not_hide_a_table(cli, predictor):
    create_files({"set/labels.csv": "image,caption\na.jpg,my first\nb.jpg,my second\n"})
    cli(*COMMAND)
    assert read_dataset()[0] == {"a.jpg": "my first", "b.jpg": "my second"}
    Path("set/labels.csv").unlink()
    create_files({"set/settings.json": '{"steps": 100, "optimizer": {"lr": 0.1}}'})
    assert read_dataset()[0] == {"a.jpg": "model sees a", "b.jpg": "model sees b"}


def test_conflict_between_user_texts_is_reported(predictor):
    create_files({"set/metadata.csv": "file_name,text\na.jpg,one\nb.jpg,two\n", "set/a.txt": "uno"})
    captions, notes = read_dataset()
    assert captions["a.jpg"] == "one" and "disagree for a.jpg. The table is used" in notes


def test_images_that_would_share_a_sidecar_are_skipped(cli, predictor):
    create_files({"set/hero.jpg": None, "set/hero.webp": None})
    result = cli(*COMMAND, "--output", "o.csv", status=1)
    assert "hero.jpg and hero.webp would share hero.txt" in result.err
    assert set(read_texts()) == {"a.txt", "b.txt"} and "b.jpg" in Path("o.csv").read_text()
    create_files({"set/hero.txt": "my text"})
    assert "would share hero.txt" in cli(*COMMAND, status=1).err
    Path("set/hero.txt").rename("set/hero.jpg.txt")
    cli(*COMMAND)
    assert (
        read_dataset()[0].items() >= {"hero.jpg": "my text", "hero.webp": "model sees hero"}.items()
    )


def test_unwritable_sidecar_or_empty_directory_fails_only_that_input(cli, predictor):
    Path("set/a.txt").mkdir()
    assert "a.txt" in cli(*COMMAND, status=1).err
    assert Path("set/b.txt").read_text() == "model sees b\n"
    assert cli("caption", "--case", "set", "absent", status=1).out == "set\tmodel sees set\n"


def test_report_inside_a_case_directory_is_its_sidecar(cli, predictor):
    create_files({f"cases/c{index}/view.png": None for index in (1, 2, 3)})
    create_files({f"cases/c{index}/report.txt": f"report {index}" for index in (1, 2)})
    assert "--case" in cli("caption", "cases", "--sidecars", status=1).err
    cli("caption", "--case", "cases/c1", "cases/c2", "cases/c3", "--sidecars")
    assert read_dataset("cases")[0] == {"c1": "report 1", "c2": "report 2", "c3": "model sees c3"}


def test_masks_are_excluded_and_reported(cli, predictor):
    masks = ["a-masklabel.png", "b_mask.png", "masks/a.png"]
    create_files({"set/face.jpg": None, "set/face_mask.jpg": None, "set/masks/venetian.png": None})
    for name in masks:
        Image.linear_gradient("L").save(f"set/{name}")
    assert f"Left out mask files: set/{masks[0]}" in cli(*COMMAND).err
    assert set(read_texts()) == {
        "a.txt",
        "b.txt",
        "face.txt",
        "face_mask.txt",
        "masks/venetian.txt",
    }
    create_files({"set/a-masklabel.txt": "generated by an earlier version"})
    source = Source(path=Path("set"))
    assert len(read_custom(source)) == 5
    reasons = [entry.reason for entry in source.skipped if entry.path.endswith(".png")]
    assert reasons == ["a mask file"] * 3
    assert cli("caption", "set/b_mask.png").out == "model sees b_mask\n"
