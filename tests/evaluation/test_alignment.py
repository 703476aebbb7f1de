"""Captions and answers are aligned with their references by the same rules."""

import json
import random

import numpy as np
import pytest
from scenes import write_table

from capcli import CapcliError, score

TEXTS = ["a red square", "a green circle", "two blue stars"]
QUESTION = "Which color fills the middle?"


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture(params=["captions", "answers"])
def score_names(request, tmp_path):
    """Return a function that scores correct texts, in shuffled order, under other file names."""
    is_captions = request.param == "captions"
    header, question = (("caption",), ()) if is_captions else (("question", "answer"), (QUESTION,))

    def score_names(prediction_names, reference_names):
        predictions, references = (
            [(name, *question, f"text{i}") for i, name in enumerate(names)]
            for names in (prediction_names, reference_names)
        )
        random.Random(0).shuffle(predictions)
        result = score(
            write_table(tmp_path / "p.csv", [("image", *header), *predictions]),
            write_table(tmp_path / "r.csv", [("image", *header), *references]),
        )
        return result.scores["ROUGE-L" if is_captions else "accuracy"]

    return score_names


@pytest.mark.parametrize(
    ("prediction_name", "reference_name"),
    [
        ("scan{}/source.jpg", "scan{}/source.jpg"),
        ("scan{}/source.jpg", "/data/images/scan{}/source.jpg"),
        ("C:\\images\\scan{}\\source.JPG", "scan{}/source.jpg"),
        ("scan{}/source", "scan{}/source.png"),
        ("{}", "COCO_val2014_{:012}.jpg"),
    ],
)
def test_equal_file_names_match_by_directory(score_names, prediction_name, reference_name):
    names = ([name.format(i) for i in range(1, 151)] for name in (prediction_name, reference_name))
    assert score_names(*names) == pytest.approx(100)


def test_paths_relative_to_image_directory_match(score_names):
    names = ["001.jpg", "dogs/001.jpg", "dogs/001.png", "old/dogs/001.jpg"]
    assert score_names(names, [f"set/images/{name}" for name in names]) == pytest.approx(100)


def test_ambiguous_file_name_is_rejected(score_names):
    with pytest.raises(CapcliError, match=r"more than one reference matches source\.jpg"):
        score_names(["source.jpg", "source.jpg"], ["a/source.jpg", "b/source.jpg"])


def test_same_file_name_in_different_directory_does_not_match(score_names):
    with pytest.raises(CapcliError, match="no references for"):
        score_names(["c/source.jpg", "d/source.jpg"], ["a/source.jpg", "b/source.jpg"])


def test_cases_with_same_first_view_match_by_all_views(score_names):
    names = [f"atlas.jpg;{i}.jpg" for i in range(6)]
    assert score_names(names, names) == pytest.approx(100)


@pytest.fixture
def questions(tmp_path):
    rows = [(1, "2.jpg", "Which color?", "red"), (2, "1.jpg", "Which shape?", "ring")]
    return write_table(tmp_path / "q.csv", [("question_id", "image", "question", "answer"), *rows])


@pytest.mark.parametrize(
    "rows",
    [
        [("question_id", "answer"), (2, "ring"), (1, "red")],
        [("image", "question", "answer"), (1, "Which shape?", "ring"), (2, "Which color?", "red")],
        [
            ("id", "image", "question", "answer"),
            (1, "1.jpg", "Which shape?", "ring"),
            (2, "2.jpg", "Which color?", "red"),
        ],
        [
            ("question_id", "prompt", "text"),
            (2, "Which shape? Be brief.", "ring"),
            (1, "Which color? Be brief.", "red"),
        ],
    ],
)
def test_question_ids_and_image_names_are_not_confused(tmp_path, questions, rows):
    assert score(write_table(tmp_path / "p.csv", rows), questions).scores["accuracy"] == 100


def test_id_with_different_question_text_does_not_match(tmp_path, questions):
    rows = [("id", "question", "answer"), (1, "Which shape?", "ring"), (2, "Which color?", "red")]
    with pytest.raises(CapcliError, match="does not pair"):
        score(write_table(tmp_path / "p.csv", rows), questions)


def test_captions_with_a_question_id_are_scored_as_captions(cli, tmp_path):
    write_jsonl(
        tmp_path / "p.jsonl",
        [
            {"question_id": i, "image_id": 500 + i, "prompt": "Say what you see.", "text": text}
            for i, text in enumerate(TEXTS)
        ],
    )
    write_table(tmp_path / "r.csv", [("image_id", "caption"), *enumerate(TEXTS, 500)])
    command = "evaluate", "--predictions", "p.jsonl", "--references", "r.csv", "--json"
    assert cli(*command, "--prediction-column", "text").json()["scores"]["ROUGE-L"] == 100


def test_suggested_question_and_answer_column_options_work(cli, tmp_path):
    rows = [(1, "1.jpg", "Is it red?", "yes"), (2, "2.jpg", "Is it blue?", "no")]
    write_table(tmp_path / "q.csv", [("question_id", "image", "frage", "antwort"), *rows])
    write_jsonl(tmp_path / "p.jsonl", [{"question_id": i, "answer": "yes"} for i in (1, 2)])
    command = "evaluate", "--predictions", "p.jsonl", "--references", "q.csv", "--json"
    command += "--question-column", "frage"
    assert "--answer-column" in cli(*command, status=1).err
    assert cli(*command, "--answer-column", "antwort").json()["scores"]["accuracy"] == 50


def test_suggested_subset_and_split_options_work_for_answers(cli, tmp_path):
    rows = [(1, "1.jpg", "val", "red"), (1, "2.jpg", "test", "blue"), (2, "3.jpg", "test", "red")]
    header = "question_id", "image", "split", "answer", "question"
    write_table(tmp_path / "q.csv", [header, *((*row, QUESTION) for row in rows)])
    write_jsonl(tmp_path / "p.jsonl", [{"question_id": 1, "answer": "blue"}])
    command = "evaluate", "--predictions", "p.jsonl", "--references", "q.csv", "--json"
    assert "--split" in cli(*command, status=1).err
    assert "--subset" in cli(*command, "--split", "test", status=1).err
    assert cli(*command, "--split", "test", "--subset").json()["scores"]["accuracy"] == 100


def test_off_by_one_ids_error_does_not_suggest_subset():
    with pytest.raises(CapcliError, match="from 0 and the other from 1") as error:
        score(dict(enumerate(TEXTS)), dict(enumerate(TEXTS, 1)))
    assert "--subset" not in str(error.value)


def test_against_file_may_have_extra_rows_but_no_missing_ones():
    references = dict(enumerate(TEXTS))
    result = score(references, references, against=references | {9: "a cat"})
    assert result.comparisons[0].scores == result.scores
    with pytest.raises(CapcliError, match="no prediction for 1, 2") as error:
        score(references, references, against={0: "a cat"})
    assert "--subset" not in str(error.value)


def test_line_aligned_files_match_by_position(cli, tmp_path):
    (tmp_path / "gts.csv").write_text("".join(f"{text} .\n" for text in TEXTS))
    (tmp_path / "res.csv").write_text(f"{TEXTS[0]} .\n\n{TEXTS[2]} .\n")
    command = "evaluate", "--predictions", "res.csv", "--references", "gts.csv"
    result = cli(*command, "--against", "gts.csv", "--json")
    assert "by position" in result.err
    assert result.json()["scores"]["ROUGE-L"] == pytest.approx(200 / 3)
    (tmp_path / "res.csv").write_text(f"{TEXTS[0]} .\n{TEXTS[2]} .\n")
    assert "has 2 texts and the references have 3" in cli(*command, "--subset", status=1).err


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_lists_score_like_mappings(container):
    predictions, references = ["a square", "", "blue stars"], [[text, "a shape"] for text in TEXTS]
    expected = score(dict(enumerate(predictions)), dict(enumerate(references)))
    actual = score(container(predictions), container(references), against=[TEXTS])
    assert (actual.scores, actual.intervals) == (expected.scores, expected.intervals)
    assert actual.comparisons[0].scores["ROUGE-L"] == pytest.approx(100)


def test_list_of_coco_results_matches_by_id():
    results = [{"image_id": i, "caption": text} for i, text in enumerate(TEXTS)]
    assert score(results[::-1], results).scores["ROUGE-L"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (TEXTS[:2], TEXTS, "has 2 texts and the references have 3"),
        (TEXTS, dict(enumerate(TEXTS, 1)), "Add an id"),
        (dict(enumerate(TEXTS, 1)), TEXTS, "Add an id"),
        (set(TEXTS), TEXTS, "not set"),
        ([object()] * 3, TEXTS, "index 0: expected a str"),
        ([text.split() for text in TEXTS], TEXTS, "more than one prediction"),
        ([], [], "contains no captions"),
        (TEXTS, None, "need references"),
    ],
)
def test_invalid_list_inputs_are_rejected(predictions, references, message):
    with pytest.raises(CapcliError, match=message):
        score(predictions, references)
