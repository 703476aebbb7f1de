import json
import math
import subprocess
import sys

import pytest
import torch
from pycocotools.coco import COCO
from scenes import ENCODER, render_scenes, write_table
from toy_models import rescore_captions

import capcli
from capcli.dataset.dataset_file import Dataset
from capcli.features.store.features import FeatureSet
from capcli.models.inputs import Inputs
from capcli.models.model_file import Model

REFERENCES = {
    7: ["a dog runs", "the dog runs"],
    8: ["a cat sits", "the cat sits"],
    9: ["red car", "a car"],
}
PERFECT_PREDICTIONS = {key: texts[0] for key, texts in REFERENCES.items()}


def write_coco_file(path, names, captions):
    images = [{"id": key, "file_name": name} for key, name in names.items()]
    annotations = [{"image_id": key, "caption": text} for key in names for text in captions[key]]
    annotations = [entry | {"id": i} for i, entry in enumerate(annotations)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations}))


@pytest.fixture
def references(tmp_path):
    write_coco_file(
        tmp_path / "references.json", {key: f"{key:04}.jpg" for key in REFERENCES}, REFERENCES
    )
    return tmp_path / "references.json"


def test_preprocess_train_caption_evaluate_on_coco_layout(cli, tmp_path):
    root = tmp_path / "data/coco"
    for seed, subset in enumerate(["train2017", "val2017"]):
        scenes = dict(enumerate(render_scenes(root / subset, 10, seed), 100 * seed))
        names, captions = (
            {key: get_value(scene) for key, scene in scenes.items()}
            for get_value in (lambda scene: scene.name, lambda scene: [scene.caption])
        )
        write_coco_file(root / f"annotations/captions_{subset}.json", names, captions)
    cli("preprocess", "coco", "--encoder", ENCODER)
    assert "epochs" in cli("train", "--width", 32, "--lr", 0.01).err
    assert cli("caption", root / "val2017/1-0.png").out.startswith("a ")
    result = cli("evaluate", "--output", "results.json", "--json").json()
    assert result["images"] == 10 and "split:test|beam:3" in result["signature"]
    references_path = root / "annotations/captions_val2017.json"
    assert sorted(COCO(references_path).loadRes("results.json").getImgIds()) == list(
        range(100, 110)
    )
    assert capcli.score("results.json", references_path).scores == pytest.approx(result["scores"])
    assert all(name in cli("info").out for name in ("coco-soft", ENCODER))


@pytest.mark.parametrize(
    "format_id", [str, "{}.0".format, "{:04}.jpg".format, "photos/{:04}.JPG".format]
)
def test_ids_match_regardless_of_format(references, tmp_path, format_id):
    rows = [(format_id(key), text) for key, text in reversed(PERFECT_PREDICTIONS.items())]
    predictions = write_table(tmp_path / "p.csv", [("image_id", "caption"), *rows])
    assert capcli.score(predictions, references).scores["ROUGE-L"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([7, 8], "no prediction for 9"),
        ([7, 8, 9, 5], "no references for 5"),
        ([7, 8, 9, "9"], "more than one prediction for 9"),
    ],
)
def test_unmatched_predictions_are_listed_in_error(cli, references, tmp_path, ids, message):
    (tmp_path / "p.json").write_text(json.dumps([{"image_id": i, "caption": "a dog"} for i in ids]))
    arguments = "evaluate", "--predictions", "p.json", "--references", references
    assert message in cli(*arguments, status=1).err
    if "9" not in ids:
        assert cli(*arguments, "--subset", "--json").json()["images"] == len(set(ids) - {5})


@pytest.mark.parametrize(("ids", "split"), [([7, 8], "val"), ([9], "test"), ([7, 8, 9], "all")])
def test_split_is_inferred_from_predictions(tmp_path, ids, split):
    rows = [(key, text, "test" if key == 9 else "val") for key, text in PERFECT_PREDICTIONS.items()]
    references = write_table(tmp_path / "r.csv", [("image_id", "caption", "split"), *rows])
    assert f"split:{split}" in capcli.score(dict.fromkeys(ids, "a dog"), references).signature


def test_unlabeled_dataset_produces_submission_file(cli, workspace, tmp_path):
    scenes = dict(enumerate(render_scenes(tmp_path, 3, seed=5), 40))
    write_coco_file(
        tmp_path / "test.json",
        {key: scene.name for key, scene in scenes.items()},
        dict.fromkeys(scenes, ()),
    )
    cli("preprocess", "custom", "test.json", "--encoder", ENCODER)
    assert "--output" in cli("evaluate", status=2).err
    cli("evaluate", "--output", "out.json")
    expected = [{"image_id": key, "caption": scene.caption} for key, scene in scenes.items()]
    assert json.loads((tmp_path / "out.json").read_bytes()) == expected


def test_scoring_and_help_do_not_import_torch(references, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(PERFECT_PREDICTIONS))
    for arguments in (
        ["evaluate", "--predictions", "p.json", "--references", references, "--report", "r.html"],
        ["--help"],
        ["info"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "capcli", *arguments]
        imports = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stderr
        assert "capcli.cli" in imports and "torch" not in imports


def test_leave_one_out_baseline_matches_expected_scores():
    rows = capcli.score(
        PERFECT_PREDICTIONS, REFERENCES, metrics=["rouge"], baselines=True
    ).baselines
    leave_one_out_score = 100 * (2 / 3 + 2 / 3 + 1 / 2) / 3
    assert [row["ROUGE-L"] for row in rows.values()] == pytest.approx(
        [leave_one_out_score, (leave_one_out_score + 100) / 2]
    )


def test_cider_is_shown_as_undefined_for_one_image(cli, references, tmp_path):
    (tmp_path / "p.json").write_text('[{"image_id": 7, "caption": "a dog"}]')
    assert (
        "undefined"
        in cli("evaluate", "--predictions", "p.json", "--references", references, "--subset").out
    )


def test_evaluate_reports_comparisons_and_baselines(cli, workspace):
    cli("train", "--name", "weak", "--width", 8, "--epochs", 1)
    cli("evaluate", "--output", "weak.csv")
    result_against_run, result_against_file = (
        cli("evaluate", "-m", "soft", "--against", other, "--baselines", "--json").json()
        for other in ("weak", "weak.csv")
    )
    assert (
        result_against_run["comparisons"][0]["differences"]
        == result_against_file["comparisons"][0]["differences"]
    )
    assert result_against_run["comparisons"][0]["differences"]["CIDEr-D"]["p_value"] < 0.01
    assert result_against_run["baselines"]["nearest neighbours"]["BLEU-1"] > 70
    assert result_against_run["diversity"]["copied_share"] == 1


def test_perplexity_matches_mean_negative_log_likelihood_of_references(trained):
    model = Model.load(trained.result.model)
    dataset = Dataset.load(trained.workspace / "datasets/scenes/dataset.jsonl")
    store, records = (
        FeatureSet(trained.workspace / "features", model.header.recipe),
        dataset.get_split("test"),
    )
    log_prob = sum(
        rescore_captions(
            model.decoder,
            Inputs(torch.tensor(store.read(record.key).rows[None])),
            [dataset.vocabulary.encode(record.captions[0])],
        )[0]
        for record in records
    )
    expected = math.exp(-log_prob / (4 * len(records)))
    assert capcli.evaluate(workspace=trained.workspace).perplexity == pytest.approx(
        expected, rel=0.02
    )


def test_images_seen_in_training_are_excluded(cli, trained, workspace, tmp_path):
    dataset = Dataset.load(workspace / "datasets/scenes/dataset.jsonl")
    records = dataset.get_split("train")[:3] + dataset.get_split("test")[:4]
    for index, record in enumerate(records):
        (tmp_path / f"renamed-{index}.png").write_bytes(record.image.read_bytes())
    rows = [
        (f"renamed-{index}.png", record.captions[0], "test") for index, record in enumerate(records)
    ]
    write_table(tmp_path / "mixed.csv", [("image", "caption", "split"), *rows])
    cli("preprocess", "custom", "mixed.csv", "--encoder", ENCODER, "--image-size", 64)
    result = cli("evaluate", "--json").json()
    assert (result["images"], result["seen_in_training"]) == (4, 3)
    assert result["scores"]["BLEU-1"] > 90  # from the model's recipe, not the dataset's
    train_result = cli("evaluate", "scenes", "--split", "train", "--json").json()
    assert train_result["images"] == dataset.header.images["train"]


def test_each_against_system_is_compared(cli, workspace):
    cli("train", "--name", "weak", "--width", 8, "--epochs", 1)
    cli("evaluate", "-m", "soft", "--output", "same.json")
    command = "evaluate", "-m", "soft", "--against", "weak", "--against", "same.json"
    weak, same = cli(*command, "--json").json()["comparisons"]
    assert (
        weak["differences"]["BLEU-1"]["difference"]
        > 0
        == same["differences"]["BLEU-1"]["difference"]
    )
    assert all(text in cli(*command).out for text in ("Against weak", "Against same.json", "x 100"))


@pytest.mark.parametrize(
    ("options", "expected_flag"),
    [
        (("--predictions", "a.json", "--predictions", "b.json"), "--predictions"),
        (("--predictions", "references.json", "--device", "cpu"), "--device"),
        (("--predictions", "references.json", "--images", "."), "--images"),
        (("--predictions", "references.json", "--text-files", "lines"), "--text-files"),
    ],
)
def test_option_that_would_be_ignored_is_rejected(cli, references, options, expected_flag):
    assert expected_flag in cli("evaluate", *options, status=2).err


def test_ensemble_accepts_tuple_of_models(trained):
    model, options = trained.result.model, {"workspace": trained.workspace}
    assert capcli.evaluate(model=(model, "soft"), **options).scores["BLEU-1"] > 90
    assert len(capcli.Captioner.load((model, model), **options).predictor.models) == 2


def test_closed_stdout_does_not_crash(trained):
    command = '"$0" -m capcli info --workspace "$1" >&-'
    process = subprocess.run(
        ["sh", "-c", command, sys.executable, trained.workspace], capture_output=True
    )
    assert (process.returncode, process.stderr) == (0, b"")
