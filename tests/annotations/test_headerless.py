"""Tables with no header or no ids, and data rows that resemble a header."""

import json

import pytest
from sources import read_files, write_files

from capcli.annotations.datasets.custom import read_custom_rows
from capcli.annotations.source import QuestionDataError, Source
from capcli.errors import CapcliError

TEXTS = ["a dog, wet and cold, runs", "photo", "", '2 cats on a "mat"']


def read_table(root, text, content_type, name="table.csv"):
    write_files(root, {name: text})
    return read_custom_rows(Source(path=root / name, content_type=content_type))


@pytest.mark.parametrize("content_type", ["predictions", "references"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(TEXTS) + "\n\n"),
        ("a.csv", 'caption\n"a dog, wet and cold, runs"\nphoto\n""\n"2 cats on a ""mat"""\n'),
        ("a.json", json.dumps(TEXTS)),
    ],
)
def test_texts_without_ids_give_positional_rows(tmp_path, name, text, content_type):
    rows = read_table(tmp_path, text, content_type, name)
    assert ["".join(row.captions) for row in rows] == TEXTS
    assert {(row.image, row.id) for row in rows} == {(None, None)}


def test_table_with_unknown_columns_is_not_read_by_position(tmp_path):
    with pytest.raises(CapcliError, match="no image column among thing, finding"):
        read_table(tmp_path, "thing,finding\nx1,a dog runs\nx2,a cat sits\n", "references")


@pytest.mark.parametrize("header", ["question_id,answer,accuracy", "key,answer,accuracy"])
def test_data_row_that_names_a_role_is_not_the_header(tmp_path, header):
    text = f"{header}\n1,table,0.0\n2,picture,100.0\n3,chair,0.0\n"
    try:
        ids = [row.id for row in read_table(tmp_path, text, "predictions")]
    except CapcliError as error:
        assert header.startswith("key") and "among key, answer, accuracy" in str(error)
    else:
        assert ids == ["1", "2", "3"]


@pytest.mark.parametrize("delimiter", "|\t,")
@pytest.mark.parametrize("category", [["colour"], []])
def test_questions_without_a_header_keep_every_row(tmp_path, delimiter, category):
    rows = [["x1", *category, "which colour?", "red#crimson"], ["x2", *category, "what?", "C#"]]
    text = "\n".join(map(delimiter.join, rows))
    records = read_files(tmp_path, {"qa.txt": text}, ["x1.jpg", "x2.jpg"], "vqa")
    assert [(record.image.name, record.question, record.captions) for record in records] == [
        ("x1.jpg", "which colour?", ("red", "crimson")),
        ("x2.jpg", "what?", ("C#",)),
    ]
    with pytest.raises(QuestionDataError):
        read_table(tmp_path, text, "references")


def test_question_in_a_text_column_is_recognized(tmp_path):
    line = json.dumps({"question_id": 1, "image": "a.jpg", "text": "Is it red?", "label": "no"})
    (record,) = read_files(tmp_path, {"a.jsonl": line}, ["a.jpg"], "vqa")
    assert (record.id, record.question, record.captions) == (1, "Is it red?", ("no",))
    with pytest.raises(QuestionDataError):
        read_table(tmp_path, line, "references")


@pytest.mark.parametrize("content_type", ["predictions", "references"])
def test_question_id_does_not_make_captions_answers(tmp_path, content_type):
    line = json.dumps({"question_id": 0, "image_id": 500, "prompt": "Describe.", "text": "a dog"})
    assert [(r.id, r.captions) for r in read_table(tmp_path, line, content_type)] == [
        (500, ("a dog",))
    ]


def test_question_over_length_limit_is_rejected(tmp_path):
    table = "image,question,answer\na.jpg,{},yes\n"
    assert read_files(tmp_path, {"a.csv": table.format("x" * 2000)}, ["a.jpg"], "vqa")
    with pytest.raises(CapcliError, match=r"line 2: .* 2,001 characters, and the limit is 2,000"):
        read_files(tmp_path, {"a.csv": table.format("x" * 2001)}, ["a.jpg"], "vqa")


def test_list_under_a_blank_key_takes_the_splits_of_its_entries(tmp_path):
    entry = {"image": "b.jpg", "report": "y"}
    document = {"train": [{"image": "a.jpg", "report": "x"}], "": [entry | {"split": "test"}]}
    records = read_files(tmp_path, {"a.json": json.dumps(document)}, ["a.jpg", "b.jpg"])
    assert [record.split for record in records] == ["train", "test"]
    with pytest.raises(CapcliError, match="the key '' names no split"):
        read_files(tmp_path, {"a.json": json.dumps(document | {"": [entry]})}, [])


@pytest.mark.parametrize("parent", ["", "data/"])
@pytest.mark.parametrize("argument", ["", "{}train", "{}train/metadata.jsonl"])
def test_metadata_paths_may_be_relative_to_a_parent_directory(tmp_path, parent, argument):
    line = json.dumps({"file_name": "train/x.jpg", "text": "A dog."})
    files, image = {f"{parent}train/metadata.jsonl": line}, f"{parent}train/x.jpg"
    (record,) = read_files(tmp_path, files, [image], path=argument.format(parent))
    assert record.image == tmp_path / image
