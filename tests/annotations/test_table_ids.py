"""The ids that a table's records have in results."""

import pytest
from recording_reporter import RecordingReporter
from sources import read_files

IMAGES = ["cats/001.jpg", "dogs/001.jpg", "dogs/002.jpg"]


def read_ids(root, table, **options):
    return [record.id for record in read_files(root, {"table.csv": table}, IMAGES, **options)]


def format_table(column, values):
    rows = "".join(
        f"{value},{image},text {image}\n" for value, image in zip(values, IMAGES, strict=True)
    )
    return f"{column},image,report\n{rows}"


@pytest.mark.parametrize("content_type", ["sources", "captions"])
@pytest.mark.parametrize("column", ["slide_id", "wsi_id", "Sample ID", "case_id", "uid"])
def test_unique_id_column_gives_the_ids_unchanged(tmp_path, column, content_type):
    expected = ["007", "-dQw4", "S 1.a"]
    assert read_ids(tmp_path, format_table(column, expected), content_type=content_type) == expected


@pytest.mark.parametrize("missing_id", ["", "NA"])
def test_row_with_missing_id_is_named(tmp_path, missing_id):
    notes = RecordingReporter()
    ids = read_ids(tmp_path, format_table("id", ["a", missing_id, "c"]), reporter=notes)
    assert ids == ["a", "dogs/001.jpg", "c"]
    assert any("id cell is empty" in note and "line 3" in note for note in notes)


@pytest.mark.parametrize("column", ["image", "slide_id", "wsi_id"])
def test_single_column_provides_its_cells_as_ids(tmp_path, column):
    expected = ["cats/001", "DOGS\\001.jpg", "002"]
    assert read_ids(tmp_path, "\n".join([column, *expected]), content_type="sources") == expected


@pytest.mark.parametrize(
    ("column", "values"), [("slide_id", ["S1", "S1", "S2"]), ("patient_id", ["P1", "P2", "P3"])]
)
def test_other_identifier_column_leaves_the_image_cells_as_ids(tmp_path, column, values):
    notes = RecordingReporter()
    assert (
        read_ids(tmp_path, format_table(column, values), content_type="sources", reporter=notes)
        == IMAGES
    )
    assert "cells of the image column" in notes[0]
    assert ("--id-column 'patient_id'" in notes[0]) == (column == "patient_id")
