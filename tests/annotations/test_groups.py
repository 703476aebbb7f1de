"""Inference of the groups that splits, leak checks and confidence intervals use."""

import csv
import io
import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from medical import write_dicom
from recording_reporter import RecordingReporter
from scenes import ENCODER
from sources import read_files

import capcli
from capcli.annotations.datasets.custom import read_custom_rows
from capcli.annotations.patient_groups import resolve_patient_hashes
from capcli.annotations.source import Source
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.duplicates import label_connected_records
from capcli.dataset.records import Record, View
from capcli.dataset.splits import assign_splits, describe_split_overlap

PATIENT_COUNT, IMAGES_PER_PATIENT = 30, 4
IMAGE_COUNT = PATIENT_COUNT * IMAGES_PER_PATIENT
EXPECTED_GROUPS = [
    list(range(start, start + IMAGES_PER_PATIENT))
    for start in range(0, IMAGE_COUNT, IMAGES_PER_PATIENT)
]
ID_FORMATS = {
    "barcode": lambda patient: f"TCGA-{patient % 7:02}-{1000 + 37 * patient}",
    "code": lambda patient: f"P{patient}",
    "integer": lambda patient: patient + 1,
    "name": lambda patient: f"{'abcdef'[patient % 6]}x{'uvwxy'[patient // 6]}",
}


def format_csv(rows):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def build_attributes(patient):
    """Return category and measurement columns that are constant within a patient."""
    generator = random.Random(patient)
    return {
        "organ": generator.choice(["lung", "colon", "breast", "skin"]),
        "site": f"S{patient % 12:03}",
        "grade": f"G{generator.randint(1, 3)}",
        "patient_age": 30 + patient,
        "annotator_id": f"A{patient % 15:03}",
        "x1": generator.choice(["T1a", "T2b", "T3"]),
        "x4": f"site_{patient % 12:03}",
        "x2": f"2020-01-{patient + 1:02}",
        "x3": round(generator.random(), 3),
    }


def build_rows(get_cells, shares_text=True):
    """Return one row per image, with the columns of `get_cells(patient, index)`."""
    return [
        {"image": f"{index}.jpg", "report": f"Finding {patient if shares_text else index}."}
        | build_attributes(patient)
        | get_cells(patient, index)
        for index in range(IMAGE_COUNT)
        for patient in [index // IMAGES_PER_PATIENT]
    ]


def read_table(root, rows, **options):
    (root / "table.csv").write_text(format_csv(rows))
    return read_custom_rows(Source(path=root / "table.csv", **options))


def list_groups(rows):
    members = defaultdict(list)
    for index, row in enumerate(rows):
        if row.group is not None:
            members[row.group].append(index)
    return list(members.values())


@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("column", ["deid_patient_id", "submitter_id", "pid", "foo"])
@pytest.mark.parametrize("content_type", ["captions", "references"])
def test_identifier_column_groups_rows_that_share_text(tmp_path, column, id_format, content_type):
    notes, rows = (
        RecordingReporter(),
        build_rows(lambda patient, _: {column: ID_FORMATS[id_format](patient)}),
    )
    assert (
        list_groups(read_table(tmp_path, rows, content_type=content_type, reporter=notes))
        == EXPECTED_GROUPS
    )
    assert f"120 images into 30 groups by {column} (" in notes[0]


@pytest.mark.parametrize("id_format", ["barcode", "code", "integer"])
def test_identifier_column_groups_rows_that_share_nothing_else(tmp_path, id_format):
    rows = build_rows(lambda patient, _: {"foo": ID_FORMATS[id_format](patient)}, False)
    assert list_groups(read_table(tmp_path, rows)) == EXPECTED_GROUPS


def test_number_column_groups_rows_that_share_a_directory(tmp_path):
    notes = RecordingReporter()
    rows = build_rows(lambda p, index: {"foo": 50 + 7 * p, "image": f"d{p}/{index}.jpg"}, False)
    assert list_groups(read_table(tmp_path, rows, reporter=notes)) == EXPECTED_GROUPS
    assert "share a directory" in notes[0]


@pytest.mark.parametrize("path", ["p{0}/{1}.jpg", "images/CXR{0}_view{1}.png"])
@pytest.mark.parametrize("shares_text", [True, False])
def test_path_prefix_groups_only_images_that_share_text(tmp_path, path, shares_text):
    rows = build_rows(lambda patient, index: {"image": path.format(patient, index)}, shares_text)
    assert list_groups(read_table(tmp_path, rows)) == (EXPECTED_GROUPS if shares_text else [])


@pytest.mark.parametrize("template", ["Finding in the {organ}.", "Grade {grade}.", "Stage {x1}."])
def test_category_columns_do_not_group_even_if_they_determine_the_text(tmp_path, template):
    rows = build_rows(lambda patient, _: {})
    for row in rows:
        row |= {"report": template.format(**row), "image": f"{row['organ']}/{row['image']}"}
    assert list_groups(read_table(tmp_path, rows)) == []


def test_templated_reports_do_not_make_an_age_an_identifier(tmp_path):
    generator = random.Random(0)
    rows = [
        {
            "image": f"{index}.jpg",
            "foo": generator.randint(20, 90),
            "report": "Normal." if generator.random() < 0.8 else f"Finding {index}.",
        }
        for index in range(200)
    ]
    assert list_groups(read_table(tmp_path, rows)) == []


@pytest.mark.parametrize(
    "get_study",
    [
        lambda index: {"study_id": f"S{5000 + index // 2}"},
        lambda index: {"bar": f"S{5000 + index // 2}"},
        lambda index: {"study": index % 2 + 1},
    ],
    ids=["named", "unnamed", "numbered per patient"],
)
def test_patient_column_is_preferred_to_a_study_column(tmp_path, get_study):
    rows = build_rows(lambda patient, index: get_study(index) | {"foo": f"X{patient:04}"}, False)
    assert list_groups(read_table(tmp_path, rows)) == EXPECTED_GROUPS


def test_unnamed_site_code_does_not_merge_patients(tmp_path):
    rows = [
        {"image": f"{i}.jpg", "foo": f"X{i // 2:04}", "bar": f"H{i // 20:03}", "text": i // 2}
        for i in range(600)
    ]
    assert len(list_groups(read_table(tmp_path, rows))) == 300


def test_column_that_varies_within_an_image_does_not_group(tmp_path):
    rows = [{"image": f"{i // 3}.jpg", "foo": f"W{i % 40:04}", "caption": i} for i in range(120)]
    assert list_groups(read_table(tmp_path, rows)) == []


@pytest.mark.parametrize("missing", ["", "unknown"])
def test_rows_with_no_identifier_are_ungrouped_and_reported(tmp_path, missing):
    notes = RecordingReporter()
    rows = build_rows(lambda patient, _: {"foo": f"X{patient:04}" if patient < 20 else missing})
    files = {"table.csv": format_csv(rows)}
    records = read_files(tmp_path, files, [row["image"] for row in rows], reporter=notes)
    assert list_groups(records) == EXPECTED_GROUPS[:20]
    assert "line 82" in notes[0]


def test_identifier_column_replaces_constant_patient_placeholder(tmp_path):
    rows = build_rows(lambda patient, _: {"patient_id": "ANON", "foo": f"X{patient:04}"})
    assert list_groups(read_table(tmp_path, rows)) == EXPECTED_GROUPS


@pytest.mark.parametrize("column", ["patient", "foo"])
@pytest.mark.parametrize(("group_by", "group_count"), [("none", 0), ("site", 12)])
def test_group_by_overrides_inference(tmp_path, column, group_by, group_count):
    rows = build_rows(lambda patient, _: {column: f"X{patient:04}"})
    assert len(list_groups(read_table(tmp_path, rows, group_by=group_by))) == group_count


def test_groups_span_tables_and_leaks_between_supplied_splits_are_reported(tmp_path):
    rows = build_rows(lambda patient, _: {"foo": f"X{patient:04}"})
    files = {"train.csv": format_csv(rows[::4]), "test.csv": format_csv(rows[1::4])}
    images = [row["image"] for row in rows]
    records = read_files(tmp_path, files, images, additional_paths=(tmp_path / "test.csv",))
    assert list_groups(records) == [[index, index + 30] for index in range(30)]
    assert "30 test images have their case in training" in describe_split_overlap(records)[0]


def test_questions_are_grouped_by_an_identifier_column(tmp_path):
    rows = [
        {"image": f"{i}.jpg", "foo": f"X{i // 4:04}", "question": "Normal?", "answer": "yes"}
        for i in range(IMAGE_COUNT)
    ]
    records = read_files(tmp_path, {"table.csv": format_csv(rows)}, [], "vqa")
    assert list_groups(records) == EXPECTED_GROUPS


@pytest.mark.parametrize("column", ["bcr_patient_barcode", "submitter_id", "pid", "foo"])
def test_renamed_tcga_patient_column_gives_the_same_groups(tmp_path, real_data, column):
    with (real_data / "tcga/slides.csv").open() as file:
        rows = list(csv.DictReader(file))
    expected = [row["patient"].casefold() for row in rows]
    renamed = [{column: row.pop("patient")} | row for row in rows]
    assert [row.group for row in read_table(tmp_path, renamed)] == expected


def build_dicom_records(patient_hashes):
    return [
        Record(i, (View(Path(f"{i}.dcm"), f"key {i}", patient_hash=value),), None, ("text",))
        for i, value in enumerate(patient_hashes)
    ]


def test_patient_hashes_stay_in_one_split_and_fill_the_held_out_splits():
    records = build_dicom_records(f"hash {index // 6}" for index in range(6000))
    records = assign_splits(resolve_patient_hashes(records, Source(path=Path())))
    patient_splits = {(record.views[0].patient_hash, record.split) for record in records}
    assert len(patient_splits) == 1000
    assert Counter(split for _, split in patient_splits) == pytest.approx(
        {"train": 800, "val": 100, "test": 100}, abs=30
    )


@pytest.mark.parametrize(
    ("hashes", "group_by", "expected_labels", "message"),
    [
        ("aabb", None, [0, 0, 2, 2], "4 DICOM cases into 2 patients"),
        ("aabb", "none", [0, 1, 2, 3], "replaces grouping by DICOM PatientID"),
        ("aaaa", None, [0, 1, 2, 3], "placeholder"),
        ("bb" + "a" * 20, None, [0, 0, *range(2, 22)], "20 of 22 DICOM cases"),
    ],
)
def test_placeholder_or_overridden_patient_hash_does_not_link(
    hashes, group_by, expected_labels, message
):
    notes = RecordingReporter()
    source = Source(path=Path(), group_by=group_by, reporter=notes)
    records = resolve_patient_hashes(build_dicom_records(hashes), source)
    assert label_connected_records(records).tolist() == expected_labels
    assert message in notes[0]


def test_preprocess_keeps_each_dicom_patient_in_one_split(tmp_path):
    generator, rows = np.random.default_rng(0), []
    for index in range(60):
        pixels = generator.integers(0, 2000, (32, 32), np.int16)
        write_dicom(tmp_path / f"{index}.dcm", pixels, PatientID=f"MRN-{index // 6}")
        rows.append({"image": f"{index}.dcm", "report": f"finding {index}"})
    (tmp_path / "table.csv").write_text(format_csv(rows))
    capcli.preprocess(
        "custom", tmp_path / "table.csv", encoder=ENCODER, image_size=64, workspace=tmp_path / "w"
    )
    dataset_file = tmp_path / "w/datasets/custom/dataset.jsonl"
    records = Dataset.load(dataset_file).records
    patient_splits = {(int(record.image.stem) // 6, record.split) for record in records}
    assert len(patient_splits) == 10
    assert {split for _, split in patient_splits} == {"train", "val", "test"}
    assert "MRN-" not in dataset_file.read_text()
