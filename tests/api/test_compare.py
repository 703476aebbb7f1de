"""Multi-seed training, `compare`, `--by`, vocabulary extension and `info FILE`."""

import csv
import io
import json
import statistics
import subprocess
import sys

import pytest
from scenes import ENCODER, write_table

from capcli.models.model_file import Model

SMALL_MODEL_ARGUMENTS = ("--width", 16, "--epochs", 2)


def test_compare_groups_seeds_and_reuses_cache_without_torch(cli, workspace, tmp_path):
    runs = cli("train", "--seeds", 2, "--name", "a_b&c", *SMALL_MODEL_ARGUMENTS, "--json").json()[
        "seeds"
    ]
    assert [run["run"] for run in runs] == ["a_b&c-seed0", "a_b&c-seed1"]
    resumed_runs = cli(
        "train", "--seeds", 3, "--name", "a_b&c", *SMALL_MODEL_ARGUMENTS, "--resume", "--json"
    ).json()["seeds"]
    assert resumed_runs[:2] == runs
    evaluations = [
        cli("evaluate", "-m", run["run"], "--against", "soft", "--json").json()
        for run in resumed_runs
    ]
    first_group, seed_group = cli(
        "compare", "soft", "a_b&c", "--plot", "curves.svg", "--json"
    ).json()["groups"]
    scores = [evaluation["scores"]["CIDEr-D"] for evaluation in evaluations]
    assert seed_group["scores"]["CIDEr-D"] == pytest.approx(statistics.mean(scores))
    assert seed_group["deviations"]["CIDEr-D"] == pytest.approx(statistics.stdev(scores))
    differences = [
        evaluation["comparisons"][0]["differences"]["CIDEr-D"]["difference"]
        for evaluation in evaluations
    ]
    assert seed_group["differences"]["CIDEr-D"]["difference"] == pytest.approx(
        statistics.mean(differences)
    )
    assert (first_group["settings"]["width"], seed_group["settings"]["width"]) == (64, 16)
    assert (
        "decoder" not in seed_group["settings"]
        and seed_group["parameters"] == runs[0]["parameters"]
    )
    assert b"<svg" in (tmp_path / "curves.svg").read_bytes()

    assert r"a\_b\&c & " in cli("compare", "soft", "a_b&c", "--format", "latex").out
    assert r"| a\_b\&c | " in cli("compare", "soft", "a_b&c", "--format", "markdown").out
    rows = list(csv.DictReader(io.StringIO(cli("compare", "soft", "a_b&c", "--format", "csv").out)))
    assert float(rows[1]["CIDEr-D"]) == pytest.approx(statistics.mean(scores), abs=1e-3)
    script = (
        "import capcli, sys; capcli.compare(['soft', 'a_b&c']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

    cli("train", "--name", "soft", "--overwrite", *SMALL_MODEL_ARGUMENTS)
    assert (
        cli("compare", "soft", "--json").json()["groups"][0]["scores"] == evaluations[0]["scores"]
    )


def test_breakdown_scores_equal_mean_of_row_scores(cli, trained, workspace, tmp_path):
    rows = [
        (
            scene.name,
            scene.caption if scene.right else "a wall",
            ("left", "right")[scene.right],
            f"n{i}",
        )
        for i, scene in enumerate(trained.scenes)
    ]
    write_table(tmp_path / "t.csv", [("image", "caption", "Side", "name"), *rows])
    cli("preprocess", "custom", "t.csv", "--images", trained.images, "--encoder", ENCODER)
    result = cli(
        "evaluate", "custom", "-m", "soft", "--by", "side", "-o", "out.csv", "--json"
    ).json()
    parts, output_rows = result["by"]["parts"], list(csv.DictReader((tmp_path / "out.csv").open()))
    assert parts["right"]["scores"]["ROUGE-L"] > 90 > 50 > parts["left"]["scores"]["ROUGE-L"]
    for side, part in parts.items():
        row_scores = [float(row["CIDEr-D"]) for row in output_rows if row["by side"] == side]
        assert (part["count"], part["scores"]["CIDEr-D"]) == (
            len(row_scores),
            pytest.approx(statistics.mean(row_scores), abs=0.01),
        )
    file_result = cli(
        "evaluate",
        "--predictions",
        "out.csv",
        "--references",
        "t.csv",
        "--subset",
        "--by",
        "side",
        "--json",
    )
    assert file_result.json()["by"]["parts"] == parts
    assert (
        "Available columns: Side"
        in cli("evaluate", "custom", "-m", "soft", "--by", "name", status=1).err
    )


def test_warm_start_appends_new_words_to_vocabulary(cli, trained, workspace, tmp_path):
    rows = [(scene.name, scene.caption.replace("red", "crimson")) for scene in trained.scenes]
    cli(
        "preprocess",
        "custom",
        write_table(tmp_path / "t.csv", [("image", "caption"), *rows]),
        "--images",
        trained.images,
        "--encoder",
        ENCODER,
    )
    result = cli("train", "custom", "--from", "soft", "--name", "more", "--epochs", 5)
    assert "Adding 1 words" in result.err
    initial_model, extended_model = (
        Model.load(workspace / f"runs/{name}/model.safetensors") for name in ("soft", "more")
    )
    assert extended_model.vocabulary.tokens == (*initial_model.vocabulary.tokens, "crimson")
    assert cli("evaluate", "custom", "-m", "more", "--json").json()["scores"]["ROUGE-L"] > 95
    cli("train", "--name", "more", "--resume")


def test_info_describes_a_model_file(cli, trained, tmp_path):
    (model,) = cli("info", trained.result.model, "--json").json()["models"]
    assert (model["parameters"], model["dataset"]) == (trained.result.parameters, "scenes")
    assert "SmolVLM" in cli("info", "starter").out
    (tmp_path / "other.safetensors").write_text("something else")
    assert "not a capcli model" in cli("info", "other.safetensors", status=1).err


def test_strong_preset_prints_time_estimate_and_ends_with_scst(cli, workspace):
    arguments = (
        "train",
        "--preset",
        "strong",
        "--encoder",
        ENCODER,
        *SMALL_MODEL_ARGUMENTS,
        "--json",
    )
    result = cli(*arguments)
    assert "to encode 0 images" in result.err.partition("Run ")[0]
    assert "transformer" in result.err
    lines = (workspace / "runs" / result.json()["run"] / "history.jsonl").read_text().splitlines()
    assert ["reward" in json.loads(line) for line in lines] == [False, True]
