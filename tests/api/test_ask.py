import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from scenes import ENCODER, write_table

import capcli
from capcli.annotations.datasets.vqa import read_questions
from capcli.annotations.source import Source
from capcli.annotations.validation import filter_usable_labels
from capcli.config.task import QUESTIONS
from capcli.dataset.records import Record, View
from capcli.errors import CapcliError
from capcli.evaluation.answers import classify_question
from capcli.evaluation.metrics.accuracy import score_answer


@pytest.fixture(scope="module")
def vqa_setup(trained, tmp_path_factory):
    """Copy the scenes workspace, and add a question dataset and a model trained on it."""
    directory = tmp_path_factory.mktemp("asked")
    rows = [("Image", "Question", "Answer")]
    for scene in trained.scenes:
        _, color, shape = scene.caption.split()
        rows += [(scene.name, "What colour is it?", color), (scene.name, "Which shape?", shape)]
        rows += [(scene.name, "What <b>is</b> there?", f"{color}, {shape}")]
    workspace_path = shutil.copytree(trained.workspace, directory / "capcli-work")
    table = write_table(directory / "questions.csv", rows)
    preprocess_result = capcli.preprocess(
        "vqa", table, images=trained.images, encoder=ENCODER, workspace=workspace_path
    )
    capcli.train(name="asking", width=48, epochs=8, lr=0.008, workspace=workspace_path)
    return workspace_path, preprocess_result


@pytest.fixture
def workspace(vqa_setup, tmp_path):
    return shutil.copytree(vqa_setup[0], tmp_path / "capcli-work")


def test_stored_images_are_not_encoded_again(vqa_setup):
    preprocess_result = vqa_setup[1]
    assert (preprocess_result.encoded, preprocess_result.cached) == (0, 240)
    assert preprocess_result.questions == {
        split: 3 * count for split, count in preprocess_result.images.items()
    }


def test_answers_depend_on_both_question_and_image(cli, workspace):
    result = cli("evaluate", "--baselines", "-o", "a.json", "--report", "r.html", "--json").json()
    assert result["scores"]["accuracy"] > 85
    assert result["baselines"]["shuffled images"]["accuracy"] < 50
    assert result["baselines"]["most frequent answer"]["accuracy"] < 30
    assert set(result["subsets"]) == {"what color", "which", "what", "single answer"}
    assert set(json.loads(Path("a.json").read_text())[0]) == {"question_id", "answer"}
    assert "What &lt;b&gt;is&lt;/b&gt; there?" in Path("r.html").read_text()


def test_ask_supports_free_form_answers_choices_and_attention(cli, trained, workspace):
    scene = trained.scenes[0]
    image, (_, color, shape) = trained.images / scene.name, scene.caption.split()
    free_form_result = cli("ask", image, "what is there", "--attention", "maps", "--json")
    assert Image.open(f"maps/{image.stem}.attention.png").width > 100
    assert cli("ask", image, "What <b>is</b> there?").out == f"{color}, {shape}\n"
    assert set(free_form_result.json()) == {"image", "question", "answer", "log_prob", "unfamiliar"}
    choice_result = cli(
        "ask", image, "which shape", "--choice", "zebra", "--choice", shape, "--json"
    )
    assert choice_result.json()["answer"] == shape and "zebra" in choice_result.err
    assert sum(choice_result.json()["choices"].values()) == pytest.approx(1)


def test_commands_require_model_of_matching_task(cli, trained, workspace):
    image = trained.images / trained.scenes[0].name
    assert "model, soft" in cli("caption", image).err
    assert "capcli ask" in cli("caption", image, "-m", "asking", status=1).err
    assert "capcli caption" in cli("ask", image, "why", "-m", "soft", status=1).err
    assert "one that answers questions" in cli("evaluate", "vqa", "-m", "soft", status=1).err
    assert (
        "questions" in cli("train", "vqa", "--from", "asking", "--objective", "scst", status=2).err
    )
    cli("ask", image, "???", status=2)


def test_multiple_choice_questions_are_answered_from_choices(cli, trained, workspace):
    rows = [("image", "question", "answer", "choice_a", "choice_b", "split")]
    for scene in trained.scenes[:20]:
        rows += [(scene.name, "Which shape?", "B", "green", scene.caption.split()[2], "test")]
    rows += [(trained.scenes[-1].name, "Which shape?", "square", "", "", "train")]
    table = write_table(Path("choices.csv"), rows)
    cli("preprocess", "vqa", table, "--images", trained.images, "--encoder", ENCODER, "--name", "c")
    cli("evaluate", "c", "-m", "asking", "-o", "a.json")
    assert [entry["answer"] for entry in json.loads(Path("a.json").read_text())] == [
        row[4] for row in rows[1:-1]
    ]


def make_record(*answers, **fields):
    return Record(1, (View(Path()),), "test", answers, question="what", **fields)


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("The Table.", "table", 1),
        ("chair, table", "table,chair", 1),
        ("chair", "table, chair", 0),
        ("two", "2", 1),
        ("1,000", "1000", 1),
        ("2.5", "25", 0),
        ("-3", "3", 0),
        ("garbage bin", "garbage_bin", 1),
        ("a", "the", 0),
        ("किताब", "कताब", 0),
        *(("HER2+", "HER2-", 0), ("HER2", "HER2-", 0), ("A+", "A-", 0), ("<5 mm", ">5 mm", 0)),
        *((".5", "5", 0), ("T1a", "T1", 0), ("hepatitis A", "hepatitis", 0), ("5%", "5", 0)),
        *(("vitamin A deficiency", "vitamin deficiency", 0), ("A positive", "positive", 0)),
        *(("CD20(-)", "CD20(+)", 0), ("5-10", "5 10", 0), ("+", "-", 0), ("1,5", "5,1", 0)),
        *(("5mm", "5 mm", 1), (".5", "0.5", 1), ("T-shirt", "t shirt", 1), ("her2–", "HER2-", 1)),
        *(("On a table.", "on the table", 1), ("man's", "mans", 1), ("5'", '5"', 0)),
    ],
)
def test_exact_match_accuracy_after_normalization(answer, reference, expected):
    assert score_answer(answer, make_record(reference)) == expected


@pytest.mark.parametrize(
    ("match_count", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)]
)
def test_consensus_accuracy_matches_published_vqa_values(match_count, expected):
    answers = ["yes"] * match_count + ["no"] * (10 - match_count)
    assert score_answer("yes", make_record(*answers)) == pytest.approx(expected)


def test_choices_are_compared_case_sensitively():
    question_record = make_record("CO", choices=("CO", "Co"))
    assert [score_answer(choice, question_record) for choice in question_record.choices] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("dog", ["dog", "?", *["cat"] * 8], 0.3),
        ("dont", ["don't"] * 3 + ["no"] * 7, 0.9),
        ("Two", ["2"] * 10, 0),  # a unanimous answer is not normalized
        ("Two", ["2"] * 9 + ["3"], 1),
        ("red, white", ["white, red"] * 9 + ["red white"], 0.3),
        ("1,000", ["1000"] * 2 + ["many"] * 8, 0.6),
        ("t-shirt", ["t shirt"] * 2 + ["tshirt"] * 8, 0.6),
    ],
)
def test_ten_references_score_matches_official_vqa_script(answer, references, expected):
    assert score_answer(answer, make_record(*references)) == pytest.approx(expected)


def test_nine_references_use_consensus_accuracy():
    assert score_answer("dog", make_record("dog", *["cat"] * 8)) == pytest.approx(8 / 27)


def test_questions_are_classified_by_question_word():
    questions = "How many cups?", "in front of what is it", "Is that what I think?", "name it"
    assert list(map(classify_question, questions)) == ["how many", "what", "yes or no", "other"]


def read_question_tuples(path):
    return [
        (
            record.id,
            record.image.name,
            record.split,
            record.question,
            record.captions,
            record.choices,
        )
        for record in read_questions(Source(path=path))
    ]


def test_reader_parses_visual7w(tmp_path):
    pair = {"qa_id": 9, "question": "Where?", "answer": "Out.", "multiple_choices": ["Up.", "In."]}
    image = {"filename": "v7w_1.jpg", "image_id": 1, "split": "val", "qa_pairs": [pair]}
    (tmp_path / "telling.json").write_text(json.dumps({"images": [image], "version": 1}))
    assert read_question_tuples(tmp_path / "telling.json") == [
        (9, "v7w_1.jpg", "val", "Where?", ("Out.",), ("In.", "Out.", "Up."))
    ]


def test_reader_parses_vqa_v2(tmp_path):
    for image_id, subset in enumerate(("train2014", "val2014"), 1):
        (tmp_path / subset).mkdir()
        (tmp_path / subset / f"COCO_{subset}_{image_id:012}.jpg").touch()
        ids = {"image_id": image_id, "question_id": 10 * image_id}
        answers = [{"answer": "no", "answer_confidence": "yes", "answer_id": i} for i in range(10)]
        for name, section, entry in (
            (f"v2_OpenEnded_mscoco_{subset}", "questions", {"question": "Is it?"}),
            (f"v2_mscoco_{subset}", "annotations", {"answers": answers}),
        ):
            document = {"data_subtype": subset, section: [ids | entry]}
            (tmp_path / f"{name}_{section}.json").write_text(json.dumps(document))
    assert read_question_tuples(tmp_path) == [
        (10, "COCO_train2014_000000000001.jpg", "train", "Is it?", ("no",) * 10, ()),
        (20, "COCO_val2014_000000000002.jpg", "test", "Is it?", ("no",) * 10, ()),
    ]
    by_questions, by_annotations = map(
        read_question_tuples, sorted(tmp_path.glob("*val2014*.json"))
    )
    assert by_questions == by_annotations and by_questions[0][4] == ("no",) * 10
    (tmp_path / "v2_mscoco_val2014_annotations.json").unlink()
    with pytest.raises(CapcliError, match="no annotations"):
        read_question_tuples(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "image,question,answer,choices\na.jpg,Which?,cup,pot|cup",
        "My questions\n\nAnswer;Image;Option 1;Option 2;QUESTION\nCup;a.jpg;pot;cup;Which?\n;;;;",
        "image\tquestion\tA\tB\tanswer\na.jpg\tWhich?\tpot\tcup\tb",
        '{"image": "a.jpg", "question": "Which?", "answer": "cup", "choices": ["pot", "cup"]}',
    ],
)
def test_reader_parses_question_table_variants(tmp_path, text):
    (tmp_path / "q.txt").write_text(text)
    assert read_question_tuples(tmp_path / "q.txt") == [
        (1, "a.jpg", None, "Which?", ("cup",), ("cup", "pot"))
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\na.jpg,a cup", "no question column"),
        ("image,question,answer\na.jpg,,cup", "line 2: the question is empty"),
        ("image,question,answer,choices\na.jpg,Which?,1,pot|cup", "not among the choices"),
    ],
)
def test_invalid_question_table_error_states_cause(tmp_path, text, message):
    (tmp_path / "q.csv").write_text(text)
    with pytest.raises(CapcliError, match=message):
        read_question_tuples(tmp_path / "q.csv")


def test_blank_choice_does_not_shift_answer_letters(tmp_path):
    (tmp_path / "q.csv").write_text("image,question,B,A,C,D,answer\na.jpg,Which?,,dog,cat,fox,C")
    assert read_question_tuples(tmp_path / "q.csv")[0][4:] == (("cat",), ("cat", "dog", "fox"))


@pytest.mark.parametrize(("other_answer", "expected"), [("D", "O"), ("AB", "B"), ("A", None)])
def test_ambiguous_letter_answer_is_resolved_from_other_rows(tmp_path, other_answer, expected):
    rows = [("a.jpg", "Which group?", "A|O|B|AB", answer) for answer in ("B", other_answer)]
    table = write_table(tmp_path / "q.csv", [("image", "question", "choices", "answer"), *rows])
    if expected:
        assert read_question_tuples(table)[0][4] == (expected,)
    else:
        with pytest.raises(CapcliError, match=r"line 2: .* could be the choice 'B'"):
            read_question_tuples(table)


def test_vqa_test_and_test_dev_files_keep_question_ids(tmp_path):
    for subset, ids in (("test2015", (71, 72)), ("test-dev2015", (72,))):
        entries = [{"image_id": 7, "question_id": i, "question": f"Is it {i}?"} for i in ids]
        document = {"data_subtype": subset, "questions": entries}
        (tmp_path / f"v2_mscoco_{subset}_questions.json").write_text(json.dumps(document))
    assert sorted(row[0] for row in read_question_tuples(tmp_path)) == [71, 72]


@pytest.mark.parametrize(
    ("answers", "expected_count"),
    [(("None",), 1), (("+",), 1), (("NA",), 0), (("?", "NA", *["no"] * 8), 10)],
)
def test_placeholder_answers_are_dropped_unless_they_are_votes(answers, expected_count):
    labeled, _ = filter_usable_labels(
        [make_record(*answers), make_record("yes")], Source(path=Path()), QUESTIONS
    )
    assert len(labeled.captions) == expected_count


def test_caption_metrics_are_rejected_for_answers(cli, workspace):
    assert "--metrics does not apply" in cli("evaluate", "--metrics", "bleu", status=2).err
