"""A model file and its export hold no private text, and carry their terms of use."""

import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
from feature_datasets import cycle_texts, preprocess_features
from scenes import ENCODER, render_scenes, write_table

from capcli.models.model_file import Model, ModelHeader
from capcli.text.vocabulary import UNKNOWN
from capcli.workspace.layout import STARTER_SMALL_PATH, Workspace

TEXTS = "the tumor is HER2+", "no tumor is seen"
SECRETS = "88213377", "s19-40417", "03/14/1961", "kowalczyk"
PRIVATE_TEXT = " ".join(SECRETS)
FAST_FLAGS = "--width", 8, "--epochs", 1


def find_secrets(path, *extra_secrets):
    content = Path(path).read_bytes().lower()
    return [text for text in (*SECRETS, *extra_secrets) if text.lower().encode() in content]


def preprocess_private(name, **options):
    """Put the secrets in six rows of one patient."""
    training = [(2, PRIVATE_TEXT)] * 6 + cycle_texts(TEXTS, 40)
    patients = dict.fromkeys(range(6), "MRN-private")
    preprocess_features(name, training, cycle_texts(TEXTS, 2), patients, **options)


@pytest.mark.parametrize("tokenizer", ["word", "subword"])
def test_a_model_file_holds_no_text_of_one_patient(cli, tmp_path, tokenizer):
    preprocess_private("reports", tokenizer=tokenizer)
    path = cli("train", *FAST_FLAGS, "--json").json()["model"]
    assert not find_secrets(path, "MRN-private", "scan0", str(tmp_path))
    vocabulary = ModelHeader.read(Path(path)).vocabulary
    assert vocabulary.decode(vocabulary.encode(PRIVATE_TEXT)) == PRIVATE_TEXT


def test_words_added_by_a_warm_start_hold_no_text_of_one_patient(cli):
    preprocess_features("first", cycle_texts(["the tumor"], 8), [], tokenizer="word")
    cli("train", "--name", "first", *FAST_FLAGS)
    preprocess_private("second")
    result = cli("train", "second", "--from", "first", "--epochs", 1, "--json")
    vocabulary = ModelHeader.read(Path(result.json()["model"])).vocabulary
    assert not find_secrets(result.json()["model"]) and "HER2+" in vocabulary.tokens
    assert UNKNOWN not in vocabulary.encode(PRIVATE_TEXT)


def test_min_count_1_keeps_rare_words_but_not_numbers(cli):
    preprocess_private("reports", tokenizer="word", min_count=1)
    result = cli("train", *FAST_FLAGS, "--json")
    assert find_secrets(result.json()["model"]) == ["kowalczyk"] and "any names" in result.err


def test_model_distinguishes_a_rare_spelled_word_from_a_frequent_one(cli):
    training = [(1, "the tumor is HER2-")] * 4 + [(0, "the tumor is HER2+")] * 14
    preprocess_features("marker", training, [], tokenizer="word")
    path = cli("train", "--width", 128, "--precision", "fp32", "--json").json()["model"]
    assert "HER2-" not in ModelHeader.read(Path(path)).vocabulary.tokens
    for index in (0, 4):
        assert cli("caption", f"marker-files/scan{index}.npy").out.strip() == training[index][1]


def test_a_question_model_holds_no_private_question_or_answer(cli, tmp_path):
    scenes = render_scenes(tmp_path, 12)
    rows = [(scene.name, "what is it", scene.caption, "train") for scene in scenes]
    rows += [(scenes[0].name, f"is it {SECRETS[3]} {n}", SECRETS[0], "train") for n in range(5)]
    table = write_table(tmp_path / "asked.csv", [("image", "question", "answer", "split"), *rows])
    cli("preprocess", "vqa", table, "--encoder", ENCODER, "--image-size", 64)
    assert not find_secrets(cli("train", *FAST_FLAGS, "--json").json()["model"])


def test_an_export_holds_the_terms_of_its_lineage_and_no_private_text(cli, tmp_path):
    scenes = render_scenes(tmp_path / "scenes", 8)
    rows = [(scenes[0].name, PRIVATE_TEXT, "train")] + [(*s[:2], "train") for s in scenes[1:]]
    table = write_table(tmp_path / "scenes/table.csv", [("image", "caption", "split"), *rows])
    cli("preprocess", "custom", table, "--encoder", ENCODER, "--image-size", 64)
    cli("train", "--name", "first", "--from", "starter-small", "--epochs", 1)
    shutil.move(Workspace().get_run("first").model_path, "moved.safetensors")
    cli("train", "--name", "second", "--from", "moved.safetensors", "--epochs", 1)
    (term,) = ModelHeader.read(STARTER_SMALL_PATH).terms
    assert "non-commercial" in term and term in cli("info", "second").out
    result = cli("export", "-m", "second", "-o", "model.onnx")
    assert term in result.out and "may hold names" not in result.err
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert json.loads(metadata["terms"]) == [term]
    assert not find_secrets("model.onnx", str(tmp_path), scenes[0].name)


@pytest.mark.parametrize(
    ("name", "pattern"), [("starter", "Apache-2.0.*CC BY 4.0"), ("starter-small", "non-commercial")]
)
def test_info_shows_a_starters_terms(cli, name, pattern):
    assert re.search(f"Terms .*{pattern}", cli("info", name).out)


@pytest.fixture
def released_workspace(cli, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "specimens/version-2", tmp_path / "capcli-work")
    return Workspace()


def test_a_released_run_from_a_starter_shows_its_terms(cli, released_workspace):
    run = released_workspace.get_run("soft")
    start = "/another/installation/capcli/starter-small.safetensors"
    run.write_config(run.read_config().model_copy(update={"start": start}))
    assert "non-commercial" in cli("info", "soft").out


def test_a_warm_start_from_a_released_model_keeps_its_vocabulary_and_warns(cli, released_workspace):
    result = cli("train", "--from", "soft", "--epochs", 1, "--json")
    initial_model = Model.load(released_workspace.get_run("soft").model_path)
    assert Model.load(Path(result.json()["model"])).vocabulary == initial_model.vocabulary
    assert "may hold names" in result.err
