"""Scoring selects the prediction column, and matches predictions to the correct images."""

import json

import pytest
from scenes import write_table

from capcli import CapcliError, score

REFERENCES = {"1.jpg": "one red kite flies high", "2.jpg": "a grey cat sleeps indoors"}
PREDICTIONS = {"1.jpg": "two goats eat dry hay", "2.jpg": "some boats leave the port"}


@pytest.fixture
def references(tmp_path):
    return write_table(tmp_path / "r.csv", [("file_name", "caption"), *REFERENCES.items()])


def write_combined_file(path, reference_column, prediction_column):
    rows = [
        {
            "file_name": name,
            reference_column: REFERENCES[name],
            prediction_column: PREDICTIONS[name],
        }
        for name in REFERENCES
    ]
    if path.suffix == ".csv":
        return write_table(path, [rows[0], *(row.values() for row in rows)])
    rows_by_name = {
        row["file_name"]: {
            reference_column: row[reference_column],
            prediction_column: row[prediction_column],
        }
        for row in rows
    }
    path.write_text(json.dumps(rows_by_name if "keyed" in path.name else rows))
    return path


@pytest.mark.parametrize("name", ["p.csv", "p.json", "keyed.json"])
@pytest.mark.parametrize(
    "columns",
    [
        *(("caption", "prediction"), ("reference", "prediction"), ("ground_truth", "caption")),
        *(("report", "generated_report"), ("gt", "pred")),
    ],
)
def test_prediction_column_is_scored_instead_of_reference_column(
    tmp_path, references, name, columns
):
    file = write_combined_file(tmp_path / name, *columns)
    for reference_file in (references, file, None):
        assert score(file, reference_file).scores["ROUGE-L"] == 0


def test_unknown_text_column_requires_prediction_column_option(cli, tmp_path, references):
    file = write_combined_file(tmp_path / "p.csv", "caption", "blip")
    command = "evaluate", "--predictions", file, "--references", references, "--json"
    assert "--prediction-column" in cli(*command, status=1).err
    assert cli(*command, "--prediction-column", "blip").json()["scores"]["ROUGE-L"] == 0


def test_file_is_not_scored_against_itself(references):
    for options in ({}, {"caption_column": "caption"}):
        with pytest.raises(CapcliError, match="against itself"):
            score(references, references, **options)


def test_prediction_may_repeat_on_each_reference_row(tmp_path):
    rows = [(name, text, "a dog") for name in REFERENCES for text in ("a dog", "a pet")]
    file = write_table(tmp_path / "p.csv", [("image", "reference", "prediction"), *rows])
    assert "references:2" in score(file).signature


@pytest.mark.parametrize(
    ("header", "prediction_row", "reference_row"),
    [
        (("image",), ("val/1.jpg",), ("test/1.jpg",)),
        (("image_id",), ("val/1.jpg",), ("test/1.jpg",)),
        (("id", "image"), (1, "p8.jpg"), (1, "p1.jpg")),
        (("id", "split"), (1, "val"), (1, "test")),
    ],
)
def test_different_image_does_not_match(tmp_path, header, prediction_row, reference_row):
    files = [
        write_table(tmp_path / name, [(*header, "caption"), (*row, "a dog")])
        for name, row in (("p.csv", prediction_row), ("r.csv", reference_row))
    ]
    with pytest.raises(CapcliError, match="does not pair"):
        score(*files)


def test_splits_with_shared_ids_are_not_merged(tmp_path):
    rows = [(1, "a dog", "train"), (1, "the cat", "test")]
    file = write_table(tmp_path / "r.csv", [("id", "caption", "split"), *rows])
    with pytest.raises(CapcliError, match="--split"):
        score({1: "a dog"}, file)
    assert score({1: "a dog"}, file, split="test").scores["ROUGE-L"] == 0


def test_predictions_match_any_id_of_an_image(tmp_path):
    rows = [("S1", "p1.jpg", "a dog"), ("S2", "p1.jpg", "a pet"), ("S3", "p2.jpg", "a cat")]
    file = write_table(tmp_path / "r.csv", [("id", "image", "caption"), *rows])
    result = score({"S1": "a pet", "S2": "a pet", "S3": "a cat"}, file)
    assert (result.images, result.scores["ROUGE-L"]) == (2, pytest.approx(100))
