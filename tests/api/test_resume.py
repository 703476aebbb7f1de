"""`train --resume` finishes the original command, and `Run.is_finished` tells whether it has."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from feature_datasets import cycle_texts, preprocess_features
from safetensors.torch import load_file
from scenes import ENCODER, render_scenes

from capcli.api import train as train_module
from capcli.features.encoders.encoder import Encoder
from capcli.training.loop import Trainer
from capcli.training.validation import Validator
from capcli.workspace.layout import Workspace
from capcli.workspace.run import Run, ValidationResult

SETTINGS = "--width", 8, "--epochs", 2, "--lr", 0.03, "--precision", "fp32"
SEEDS = "train", "--seeds", 3, "--seed", 4, "--name", "x", *SETTINGS
TEXTS = "benign tissue", "malignant tissue"


@pytest.fixture(autouse=True)
def _dataset(cli, monkeypatch):
    preprocess_features("tissue", cycle_texts(TEXTS, 12), cycle_texts(TEXTS, 2))
    monkeypatch.setattr("capcli.report.curves.plot_training_curves", lambda history: b"")


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Return a function that runs a command and interrupts it at a call of `owner.name`."""

    def run_until(owner, name, call_number, *command):
        original, calls = getattr(owner, name), []

        def count_call(*arguments):
            calls.append(None)
            if len(calls) == call_number:
                raise KeyboardInterrupt
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, count_call)
            cli(*command, status=130)

    return run_until


def get_run(name):
    return Workspace().get_run(name)


def convert_to_version_2(run):
    fields = json.loads(run.config_path.read_text())
    for name in ("precision", "seeds", "filters_vocabulary", "finished"):
        del fields[name]
    run.config_path.write_text(json.dumps(fields | {"format_version": 2}))


@pytest.mark.parametrize(
    ("stop", "resume_options", "overwrite"),
    [
        ((Trainer, "_train_epoch", 2), ("--seeds", 3), False),
        ((Trainer, "_train_epoch", 4), (), False),
        ((train_module, "_train_run", 1), ("--name", "x"), False),
        ((train_module, "_train_run", 2), (), True),
        ((train_module, "run_post_training", 2), ("--seeds", 3), True),
        ((train_module.run_directory, "install_replacement", 1), (*SEEDS[1:], "--overwrite"), True),
    ],
)
def test_resume_gives_the_models_of_an_uninterrupted_command(
    cli, interrupt, stop, resume_options, overwrite
):
    cli(*SEEDS, "--name", "expected")
    if overwrite:
        cli(*SEEDS, "--width", 16, "--epochs", 1)
    interrupt(*stop, *SEEDS, *["--overwrite"] * overwrite)
    results = cli("train", "--resume", *resume_options, "--json").json()["seeds"]
    assert [result["run"] for result in results] == ["x-seed4", "x-seed5", "x-seed6"]
    for seed in (4, 5, 6):
        actual, expected = get_run(f"x-seed{seed}"), get_run(f"expected-seed{seed}")
        assert actual.is_finished() and actual.latest == actual
        assert actual.read_config() == expected.read_config()
        torch.testing.assert_close(
            load_file(actual.model_path), load_file(expected.model_path), rtol=0, atol=0
        )


def test_resume_finishes_a_command_that_stopped_while_encoding(cli, interrupt, tmp_path):
    render_scenes(tmp_path / "scenes", 6)
    cli("preprocess", "custom", "scenes", "--encoder", ENCODER, "--image-size", 64)
    interrupt(Encoder, "encode", 1, "train", "--seeds", 2, "--image-size", 32, *SETTINGS)
    cli("train", "--resume")
    config = get_run("custom-seed1").read_config()
    assert (config.finished, config.recipe.image_size, config.model.width) == (True, 32, 8)


@pytest.mark.parametrize(
    ("options", "advice", "corrected_options"),
    [
        (("--name", "x"), "--resume", ("--name", "x", "--resume")),
        (("--name", "x"), "--overwrite", ("--name", "x", "--overwrite")),
        (("--name", "y", "--resume"), "Leave out --resume", ("--name", "y")),
        (("--objective", "scst"), "--from", ("--objective", "scst", "--from", "x")),
        (("--resume", "--clip", 2), "Leave one of them out", ("--resume",)),
        (("--from", "x", "--name", "x", "--overwrite"), "--name", ("--from", "x", "--name", "y")),
    ],
)
def test_following_an_errors_advice_works(cli, options, advice, corrected_options):
    cli("train", "--name", "x", *SETTINGS)
    assert advice in cli("train", *SETTINGS, *options, status=(1, 2)).err
    cli("train", *SETTINGS, *corrected_options)


def test_resume_prefers_a_stopped_command_to_a_newer_finished_run(cli, interrupt):
    interrupt(Trainer, "_train_epoch", 3, *SEEDS)
    cli("train", "--name", "newer", *SETTINGS)
    assert "x-seed4 has already finished" in cli("train", "--resume").err
    assert get_run("x-seed6").is_finished()


def test_resume_rejects_a_changed_setting_before_any_seed_trains(cli, interrupt):
    interrupt(train_module, "_train_run", 2, *SEEDS)
    error = cli("train", "--seeds", 3, "--resume", "--lr", 0.5, status=1).err
    assert "--lr (0.03, not 0.5)" in error and not get_run("x-seed5").model_path.exists()


def test_resume_of_one_seed_by_name_leaves_the_others(cli, interrupt):
    interrupt(Trainer, "_train_epoch", 1, *SEEDS)
    cli("train", "--resume", "--name", "x-seed5")
    assert [get_run(f"x-seed{seed}").is_finished() for seed in (4, 5, 6)] == [False, True, False]


def test_unstarted_seeds_inherit_the_settings_of_a_version_2_run(cli, interrupt):
    interrupt(Trainer, "_train_epoch", 2, *SEEDS)
    convert_to_version_2(get_run("x-seed4"))
    for seed in (5, 6):
        shutil.rmtree(get_run(f"x-seed{seed}").directory)
    cli("train", "--seeds", 3, "--resume")
    first, last = (get_run(f"x-seed{seed}").read_config() for seed in (4, 6))
    assert last.dump_hyperparameters() == first.dump_hyperparameters()
    assert (last.schedule.seed, last.model.width, last.finished) == (6, 8, True)


def test_resume_with_another_decoder_starts_that_decoders_seeds(cli):
    for decoder in ("soft", "seq2seq"):
        result = cli("train", "--seeds", 1, "--decoder", decoder, *SETTINGS, "--resume", "--json")
        assert result.json()["run"] == f"tissue-{decoder}-seed0"


def test_resume_keeps_a_finished_model_whose_checkpoint_was_deleted(cli):
    expected = cli("train", "--name", "x", *SETTINGS, "--json").json()
    run = get_run("x")
    run.checkpoint_path.unlink()
    original_mtime = run.model_path.stat().st_mtime_ns
    assert cli("train", "--resume", "--json").json()["best"] == expected["best"]
    assert run.model_path.stat().st_mtime_ns == original_mtime


@pytest.mark.parametrize("is_version_2", [False, True])
@pytest.mark.parametrize("deleted", [(), ("checkpoint_path",), ("checkpoint_path", "plot_path")])
def test_early_stopping_finishes_a_run_and_an_interrupt_does_not(
    cli, interrupt, monkeypatch, is_version_2, deleted
):
    constant = ValidationResult(validation={"CIDEr-D": 1}, commonest_caption_share=0)
    monkeypatch.setattr(Validator, "__call__", lambda *_: constant)
    command = "train", *SETTINGS, "--epochs", 9, "--patience", 2
    assert cli(*command, "--name", "early", "--json").json()["epochs"] == 3
    interrupt(Trainer, "_train_epoch", 3, *command, "--name", "stopped")
    for run in map(get_run, ("early", "stopped")):
        if is_version_2:
            convert_to_version_2(run)
        for name in deleted:
            getattr(run, name).unlink(missing_ok=True)
    assert get_run("early").is_finished() and not get_run("stopped").is_finished()
    assert "2/9 (unfinished)" in cli("info").out


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_released_runs_are_finished_unless_they_were_stopped(version):
    runs = Path(__file__).parents[1] / "specimens" / version / "runs"
    assert Run(runs / "questions").is_finished() and not Run(runs / "soft").is_finished()


def test_advice_after_divergence_or_a_missing_model_works(cli):
    command = "train", "--name", "x", *SETTINGS
    assert "lower --lr and --overwrite" in cli(*command, "--lr", 1e30, status=1).err
    cli(*command, "--overwrite")
    get_run("x").model_path.unlink()
    assert "--overwrite in place of --resume" in cli(*command, "--resume", status=1).err
    cli(*command, "--overwrite")
    assert get_run("x").is_finished()
