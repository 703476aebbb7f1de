import shutil

import pytest
import torch
from scenes import ENCODER, render_scenes

import capcli
from capcli.features.encoders.network import GridNetwork
from capcli.features.store.features import list_stored_recipes
from capcli.models.model_file import Model

FINETUNE_OPTIONS = {
    "start_from": "frozen",
    "finetune_encoder": True,
    "epochs": 2,
    "lr": 0.004,
    "precision": "fp32",
}


@pytest.fixture(scope="module")
def finetuned_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    render_scenes(directory, 60)
    options = {"workspace": directory / "capcli-work", "precision": "fp32"}
    capcli.preprocess(
        "custom", directory / "captions.csv", encoder=ENCODER, image_size=64, **options
    )
    capcli.train(name="frozen", width=32, epochs=1, lr=1e-4, **options)
    return directory, capcli.train(name="tuned", **FINETUNE_OPTIONS | options)


@pytest.fixture
def workspace(finetuned_run, tmp_path):
    return shutil.copytree(finetuned_run[0] / "capcli-work", tmp_path / "capcli-work")


def test_finetuning_changes_and_saves_only_the_last_encoder_stage(finetuned_run):
    model = Model.load(finetuned_run[1].model)
    pretrained = GridNetwork(model.header.recipe.choice).backbone.state_dict()
    assert {name.split(".")[1] for name in model.tuned_weights} == {"layer4"}
    assert not any(
        torch.equal(weight, pretrained[name]) for name, weight in model.tuned_weights.items()
    )


def test_finetuned_model_uses_separate_features(cli, finetuned_run, workspace, tmp_path):
    directory, result = finetuned_run
    flags = "--precision", "fp32", "--json"
    scores = cli("evaluate", "-m", "tuned", "--split", "val", "--beam", 1, *flags).json()["scores"]
    assert scores == pytest.approx(result.best)
    cli("store", "prune", "--yes")
    assert len({recipe.name for recipe in list_stored_recipes(workspace / "features")}) == 2
    # The store has this image's features from the frozen encoder. They must not be used, so the
    # result must equal that of an empty workspace.
    image, empty_workspace = directory / "0-0.png", ("--workspace", tmp_path / "empty")
    stored_result, standalone_result = (
        cli("caption", image, "-m", result.model, *flags, *extra_flags).json()
        for extra_flags in ((), empty_workspace)
    )
    assert stored_result["log_prob"] == pytest.approx(standalone_result["log_prob"], abs=1e-3)
    preprocess_result = cli(
        "preprocess", "custom", directory / "captions.csv", "--encoder", ENCODER, "--image-size", 64
    )
    assert "fine-tuned" not in preprocess_result.out


def test_warm_start_keeps_finetuned_encoder_weights(cli, finetuned_run, workspace):
    scst_run = capcli.train(start_from="tuned", objective="scst", epochs=1)
    torch.testing.assert_close(
        Model.load(scst_run.model).tuned_weights, Model.load(finetuned_run[1].model).tuned_weights
    )


def test_resumed_finetuning_matches_uninterrupted_run(cli, finetuned_run, workspace):
    class InterruptAfterFirstEpoch(capcli.Reporter):
        def epoch(self, entry):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        capcli.train(name="interrupted", reporter=InterruptAfterFirstEpoch(), **FINETUNE_OPTIONS)
    resumed = capcli.train(resume=True, precision="fp32")
    torch.testing.assert_close(
        Model.load(resumed.model).tuned_weights, Model.load(finetuned_run[1].model).tuned_weights
    )


def test_finetuning_requires_an_initial_model(cli, workspace):
    assert "--from" in cli("train", "--finetune-encoder", status=2).err
