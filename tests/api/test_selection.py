"""When a validation split may select a model, and how the model records that split's images."""

import pytest
from feature_datasets import cycle_texts, preprocess_features

from capcli.dataset.dataset_file import Dataset
from capcli.models.model_file import Model
from capcli.training.validation import Validator
from capcli.workspace.layout import Workspace
from capcli.workspace.run import ValidationResult

TEXTS = "benign tissue", "malignant tissue", "inflamed tissue", "normal tissue"
CORRECTED = *TEXTS[:3], "normal benign tissue"
SMALL_MODEL = "--width", 16, "--epochs", 12, "--lr", 0.03


@pytest.fixture(autouse=True)
def _skip_plot(monkeypatch):
    monkeypatch.setattr("capcli.report.curves.plot_training_curves", lambda history: b"")


@pytest.fixture
def initial_run(cli):
    preprocess_features("initial", cycle_texts(TEXTS, 40), cycle_texts(TEXTS, 20))
    cli("train", "--name", "initial", *SMALL_MODEL)


def load_model(name):
    return Model.load(Workspace().get_run(name).model_path)


def load_split(dataset, split):
    return Dataset.load(Workspace().get_dataset_path(dataset)).get_split(split)


@pytest.mark.parametrize(
    ("validation_count", "reason"),
    [(2, "too small"), (0, "too small"), (21, "own output")],
)
def test_corrections_are_kept_when_validation_holds_only_uncorrected_rows(
    cli, initial_run, validation_count, reason
):
    validation = cycle_texts(TEXTS[:3], validation_count)
    preprocess_features("corrected", cycle_texts(CORRECTED, 20), validation)
    command = "train", "corrected", "--from", "initial", "--epochs", 12, "--lr", 0.03
    result = cli(*command, "--json")
    assert result.json()["best_epoch"] == 12
    assert reason in result.err and "No epoch improved" not in result.err
    assert cli("caption", "corrected-files/scan3.npy").out.strip() == CORRECTED[3]


def test_patience_on_a_small_split_does_not_select_the_initial_model(cli, initial_run):
    preprocess_features("corrected", cycle_texts(CORRECTED, 20), cycle_texts(TEXTS, 2))
    result = cli("train", "corrected", "--from", "initial", "--patience", 1, "--json")
    assert result.json()["best_epoch"] > 0


def test_a_presets_monitor_does_not_let_a_small_split_select_an_epoch(cli, monkeypatch):
    preprocess_features("small", cycle_texts(TEXTS, 8), cycle_texts(TEXTS, 2))
    scores = (
        ValidationResult(validation={"BLEU-4": n}, commonest_caption_share=0) for n in (9, 1, 2)
    )
    monkeypatch.setattr(Validator, "__call__", lambda *_: next(scores))
    result = cli("train", "--preset", "show-and-tell", "--width", 8, "--epochs", 3, "--json")
    assert result.json()["best_epoch"] == 3


@pytest.mark.parametrize(("validation_count", "selects"), [(2, False), (20, True)])
def test_only_a_large_split_tunes_decoding_parameters(cli, validation_count, selects):
    reports = [f"{text} " * 9 for text in TEXTS]
    preprocess_features("long", cycle_texts(reports, 8), cycle_texts(reports, validation_count))
    result = cli("train", "--name", "x", "--width", 8, "--epochs", 1)
    model = load_model("x")
    assert ("Chosen on validation" in result.err) is selects and model.header.search
    assert set(model.validation_images.match_records(load_split("long", "val"))) == {selects}


def test_warm_starts_accumulate_validation_images_separately_from_training_images(cli, initial_run):
    texts = [f"tissue {text}" for text in TEXTS]
    for name, start, validation_count in (("second", "initial", 20), ("third", "second", 2)):
        preprocess_features(name, cycle_texts(texts, 8), cycle_texts(texts, validation_count))
        cli("train", name, "--name", name, "--from", start, "--epochs", 1)
    origin = load_model("third").origin
    selection_records = load_split("initial", "val") + load_split("second", "val")
    assert origin.validation_images.match_records(selection_records).all()
    assert len(origin.validation_images.short_keys) == 40
    assert not origin.images.match_records(selection_records).any()


def test_a_warm_start_on_shorter_texts_keeps_the_length_limit(cli, initial_run):
    preprocess_features("short", cycle_texts(["tissue"], 4), [])
    cli("train", "short", "--name", "short", "--from", "initial", "--epochs", 1)
    assert load_model("short").header.longest_caption == 2
