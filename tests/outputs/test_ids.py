"""Ids are written to results files unchanged."""

import csv
import json
from pathlib import Path

import pytest
from fake_predictor import create_files, install_fake_predictor

import capcli
from capcli.annotations.formats.detection import read_rows
from capcli.annotations.source import Source
from capcli.outputs.overwrite_guard import Outputs
from capcli.outputs.results_file import write_results

PLAIN_IDS = ["-dQw4.jpg", "-dQw4w9WgXcQ", "--a-b_c", "@2x/logo 1.png", "+1.jpg", "-5", "007"]
FORMULAS = ["=1+1", "=a.jpg", "-2+3", "-2-3", "-A1", "@SUM(1)", "+cmd|' /C calc'!A0", "'=quoted"]


@pytest.fixture
def get_output_ids(cli, monkeypatch):
    install_fake_predictor(monkeypatch)
    create_files(dict.fromkeys(["set/cats/001.jpg", "set/dogs/001.jpg", "set/dogs/002.jpg"]))

    def run_caption(*arguments):
        cli("caption", *arguments, "--output", "o.json")
        return [row["image_id"] for row in json.loads(Path("o.json").read_bytes())]

    return run_caption


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["set"], ["cats/001.jpg", "dogs/001.jpg", "dogs/002.jpg"]),
        (["."], ["set/cats/001.jpg", "set/dogs/001.jpg", "set/dogs/002.jpg"]),
        (["set/dogs"], ["001.jpg", "002.jpg"]),
        (["set/cats", "set/dogs"], ["cats/001.jpg", "dogs/001.jpg", "dogs/002.jpg"]),
        (["set/dogs/001.jpg", "set/dogs/002.jpg"], ["001.jpg", "002.jpg"]),
        (["set/cats/001.jpg", "set/dogs/002.jpg"], ["cats/001.jpg", "dogs/002.jpg"]),
        (["--case", "set/cats", "set/dogs"], ["cats", "dogs"]),
    ],
)
def test_ids_are_relative_to_the_arguments(get_output_ids, arguments, expected):
    assert get_output_ids(*arguments) == expected


def test_coco_names_become_integers_except_in_a_table(get_output_ids):
    create_files({"coco/val/000000000139.jpg": None, "t.csv": "image_id\n000000000139.jpg\n"})
    assert get_output_ids("coco") == [139]
    assert get_output_ids("t.csv", "--images", "coco/val") == ["000000000139.jpg"]


def test_csv_escapes_formulas_but_not_plain_ids(tmp_path):
    ids = PLAIN_IDS + FORMULAS
    write_results(Outputs(), tmp_path / "o.csv", [(image_id, "- clear lungs") for image_id in ids])
    with (tmp_path / "o.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows] == PLAIN_IDS + [f"'{formula}" for formula in FORMULAS]
    assert {row[1] for row in rows} == {"'- clear lungs"}


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "xlsx", "parquet"])
def test_ids_survive_a_round_trip_into_scoring(tmp_path, suffix):
    references = {name: f"caption number {i}" for i, name in enumerate(PLAIN_IDS + FORMULAS)}
    write_results(Outputs(), path := tmp_path / f"o.{suffix}", list(references.items()))
    rows = read_rows(path, Source(path=path, content_type="predictions"))
    assert [row.name for row in rows] == list(references)
    assert capcli.score(path, references).scores["ROUGE-L"] == pytest.approx(100)
