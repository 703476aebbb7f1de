import errno
import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image
from scenes import ENCODER, render_scenes, write_table
from toy_models import build_toy_decoder, make_inputs

from capcli.config.model import DECODERS
from capcli.config.recipe import Recipe
from capcli.config.training import Schedule, TrainOptions, TrainSettings
from capcli.dataset.dataset_file import Dataset, DatasetHeader
from capcli.dataset.records import Record, View
from capcli.models.inputs import Inputs, PaddedCaptions
from capcli.models.model_file import Model
from capcli.models.tensor_file import read_tensors
from capcli.training import loop, validation
from capcli.training.defaults import choose_model, choose_schedule, merge_settings
from capcli.training.ema import EMA
from capcli.training.loader import Batch
from capcli.training.objectives.cross_entropy import CrossEntropy, drop_locations
from capcli.workspace.run import Run, ValidationResult

FAST_FLAGS = "--width", 16, "--epochs", 1


def create_validation_result(cider):
    return ValidationResult(validation={"CIDEr-D": cider}, commonest_caption_share=0)


def test_training_reduces_loss_and_writes_history_and_plot(trained):
    run_directory = trained.result.model.parent
    history = [
        json.loads(line) for line in (run_directory / "history.jsonl").read_text().splitlines()
    ]
    assert trained.result.best["BLEU-1"] > 95
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert 0 < history[0]["gradient_norm"] < history[0]["largest_gradient_norm"]
    assert Image.open(run_directory / "training.png").width > 500


@pytest.mark.parametrize("decoder", sorted(set(DECODERS) - {"soft"}))
def test_every_decoder_learns_from_the_images(cli, workspace, decoder):
    result = cli(
        "train", "--decoder", decoder, "--width", 48, "--epochs", 12, "--lr", 0.008, "--json"
    ).json()
    assert result["run"] == f"scenes-{decoder}"
    assert result["best"]["BLEU-1"] > 80  # a constant caption scores about 60


@pytest.mark.parametrize(("clip", "expected_fraction"), [(1e-6, 1), (1e6, 0)])
def test_history_records_the_fraction_of_clipped_steps(cli, workspace, clip, expected_fraction):
    cli("train", *FAST_FLAGS, "--name", "x", "--clip", clip)
    assert (
        json.loads((workspace / "runs/x/history.jsonl").read_text())["clipped_share"]
        == expected_fraction
    )


def test_label_smoothing_matches_torch_cross_entropy():
    decoder = build_toy_decoder("soft")
    batch = Batch(
        make_inputs(decoder, 2),
        PaddedCaptions.from_tokens([[[4, 5, 6], [5]], [[6]]], torch.device("cpu")),
        3,
    )
    actual, _ = CrossEntropy(decoder, Schedule(label_smoothing=0.2))(batch, 0)
    logits = decoder.compute_logits(
        decoder.run_teacher_forcing(batch.inputs, batch.captions.tokens).outputs
    )
    expected = torch.nn.functional.cross_entropy(
        logits.flatten(0, 2), batch.captions.targets.flatten(), ignore_index=0, label_smoothing=0.2
    )
    weights = list(decoder.parameters())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, weights), torch.autograd.grad(expected, weights)
    )


def test_scheduled_sampling_replaces_tokens_at_the_requested_rate():
    decoder = build_toy_decoder("soft")
    decoder.word_bias.data[6] = 100
    mixed_tokens = CrossEntropy(decoder, Schedule()).apply_scheduled_sampling(
        make_inputs(decoder, 50), torch.full((50, 5, 9), 4), 0.3
    )
    assert (mixed_tokens[..., 0] == 4).all()
    assert (mixed_tokens[..., 1:] == 6).float().mean() == pytest.approx(0.3, abs=0.04)


def test_early_stopping_keeps_the_first_best_epoch(cli, workspace, monkeypatch):
    scores, weights = iter([10, 30, 20, 30, 99]), []

    def record_and_score(self, model):
        weights.append(model.decoder.word_bias.detach().clone())
        return create_validation_result(next(scores))

    monkeypatch.setattr(validation.Validator, "__call__", record_and_score)
    monkeypatch.setattr("capcli.report.curves.plot_training_curves", lambda history: b"")
    result = cli("train", "--width", 16, "--epochs", 9, "--patience", 2, "--json").json()
    assert (result["epochs"], result["best"]["CIDEr-D"]) == (4, 30)
    assert torch.equal(Model.load(workspace.parent / result["model"]).decoder.word_bias, weights[1])


def test_nan_loss_stops_training_with_a_finite_checkpoint(cli, workspace, monkeypatch):
    forward = CrossEntropy.forward
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        CrossEntropy,
        "forward",
        lambda self, batch, progress: [
            x * (torch.nan if progress > 0.6 else 1) for x in forward(self, batch, progress)
        ],
    )
    assert "NaN" in cli("train", "--name", "x", "--width", 16, "--epochs", 2, status=1).err
    for name in ("state", "model"):
        tensors = read_tensors(workspace / f"runs/x/{name}.safetensors", name)[1]
        assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_existing_run_changes_only_with_overwrite_and_a_free_lock(cli, workspace):
    model = workspace / "runs/soft/model.safetensors"
    original_bytes = model.read_bytes()
    assert "exists" in cli("train", "--name", "soft", status=1).err
    assert "--lr (0.004, not 0.5)" in cli("train", "--resume", "--lr", 0.5, status=1).err
    with FileLock(workspace / "runs/soft/.lock"):
        assert "Another process" in cli("train", "--name", "soft", "--overwrite", status=1).err
    assert model.read_bytes() == original_bytes
    assert [cli("train", *FAST_FLAGS, "--json").json()["run"] for _ in range(2)] == [
        "scenes-soft",
        "scenes-soft-2",
    ]
    cli("train", "--name", "soft", "--overwrite", *FAST_FLAGS)
    assert model.read_bytes() != original_bytes


def test_identical_captions_for_all_images_cause_a_warning(cli, tmp_path):
    scenes = render_scenes(tmp_path, 16)
    rows = [(scene.name, "a shape", "train" if i < 10 else "val") for i, scene in enumerate(scenes)]
    write_table(tmp_path / "captions.csv", [("image", "caption", "split"), *rows])
    cli("preprocess", "custom", "captions.csv", "--encoder", ENCODER, "--image-size", 64)
    assert "100% of the images the same caption" in cli("train", "--width", 16, "--lr", 0.02).err


def test_flags_override_config_file_which_overrides_preset(tmp_path):
    (tmp_path / "c.toml").write_text(
        'preset = "show-attend-tell"\nlabel-smoothing = 0.2\nepochs = 3'
    )
    flags = TrainOptions.from_keywords(
        epochs=4, decoder="hard", lr=None, config=tmp_path / "c.toml"
    )
    settings = merge_settings(flags)
    assert (settings.grid, settings.label_smoothing, settings.epochs) == (14, 0.2, 4)


@pytest.mark.parametrize(
    "options",
    [
        ("--layers", 5),
        ("--width", 30),
        ("--decoder", "transformer", "--cell", "gru"),
        ("--name", "../x"),
    ],
)
def test_invalid_settings_are_usage_errors(cli, workspace, options):
    assert (
        str(options[-1 if options[0] == "--name" else -2]) in cli("train", *options, status=2).err
    )


def test_default_hyperparameters_depend_on_the_dataset(recipe):
    def choose_defaults(image_count, text="a dog", recipe=recipe, captions_per_image=5, **options):
        header = DatasetHeader.model_construct(
            questions={},
            images={"train": image_count},
            captions={"train": captions_per_image * image_count},
            recipes=(recipe,),
        )
        dataset = Dataset("d", header, None, [Record(0, (View(Path()),), "train", (text,))])
        model = choose_model(TrainSettings(), dataset)
        return model, choose_schedule(TrainSettings(**options), model, dataset)

    (small_model, small_schedule), (large_model, large_schedule) = (
        choose_defaults(50),
        choose_defaults(113_000),
    )
    assert small_model.width < large_model.width
    assert (
        small_schedule.batch_size < large_schedule.batch_size
        and small_schedule.epochs > large_schedule.epochs
    )
    model, schedule = choose_defaults(
        1000, "a long report " * 30, Recipe.from_precomputed_features(8)
    )
    assert model.decoder == "transformer" and schedule.word_loss
    assert schedule.epochs < choose_defaults(1000)[1].epochs

    def get_epoch_counts(*arguments, **options):
        _, schedule = choose_defaults(*arguments, **options)
        return schedule.epochs, schedule.scst_epochs

    assert get_epoch_counts(6000) == (9, 3) and get_epoch_counts(6000, epochs=1) == (1, 0)
    assert (
        get_epoch_counts(6000, objective="xe")
        == get_epoch_counts(30_000, captions_per_image=1)
        == (7, 0)
    )
    assert get_epoch_counts(6000, scst_epochs=0) == (7, 0)
    assert get_epoch_counts(6000, "a long report " * 30) == (7, 0)


def test_drop_locations_keeps_view_indices_and_drops_padding_first():
    indices = torch.arange(40).expand(2, -1)
    mask = indices < torch.tensor([[40], [5]])
    kept = drop_locations(Inputs(indices[..., None], mask, views=indices), 0.5)
    assert kept.mask.sum(1).tolist() == [20, 5] and torch.equal(kept.features[..., 0], kept.views)
    assert len(set(kept.views[0].tolist())) == 20 and kept.views[0].max() >= 20


def test_ema_lags_by_its_window_and_restores_current_weights():
    weight = torch.zeros(1)
    average = EMA([weight])
    for step in range(1000):
        weight.fill_(step)
        average.update(step)
    with average.use_averaged_weights():
        # Step t has a weight proportional to t ** 9, so the mean is 10 / 11 of the step count.
        assert weight.item() == pytest.approx(1000 * 10 / 11, abs=3)
    assert weight.item() == 999


def stub_validation_scores(monkeypatch, *scores):
    remaining = iter(scores)
    monkeypatch.setattr(
        validation.Validator, "__call__", lambda *_: create_validation_result(next(remaining))
    )


def test_small_validation_split_keeps_the_last_epoch(cli, trained, workspace, monkeypatch):
    cli("preprocess", "custom", trained.images / "captions.csv", "--encoder", ENCODER, "--limit", 8)
    stub_validation_scores(monkeypatch, 90, 10, 10, 10, 20)
    result = cli("train", "--width", 8, "--epochs", 5, "--json")
    assert (result.json()["best_epoch"], result.json()["epochs"]) == (5, 5)
    assert "too small to choose" in result.err
    assert cli("info", "custom-soft", "--json").json()["runs"][0]["best"] == {"CIDEr-D": 20}


def test_warm_start_keeps_initial_weights_without_improvement(cli, trained, workspace):
    result = cli("train", "--from", "soft", "--epochs", 1, "--lr", 0.5, "--json")
    assert (result.json()["best_epoch"], result.json()["best"]) == (0, trained.result.best)
    assert "No epoch improved" in result.err
    models = (
        Model.load(path)
        for path in (trained.result.model, workspace.parent / result.json()["model"])
    )
    torch.testing.assert_close(*(model.decoder.state_dict() for model in models), rtol=0, atol=0)


def test_overwrite_keeps_existing_run_until_replacement_finishes(cli, workspace, monkeypatch):
    def read_run_files():
        return [path.read_bytes() for path in Run(workspace / "runs/soft").files]

    def interrupt(*_):
        raise KeyboardInterrupt

    original_files, overwrite_command = (
        read_run_files(),
        ("train", "--name", "soft", "--overwrite", *FAST_FLAGS),
    )
    assert "diverged" in cli(*overwrite_command, "--lr", 1e30, status=1).err
    with monkeypatch.context() as patched:
        patched.setattr("capcli.cli.console.ConsoleReporter.epoch", interrupt)
        cli(*overwrite_command, status=130)
    assert read_run_files() == original_files
    model = cli("train", "--resume", "--json").json()["model"]
    assert model == "capcli-work/runs/soft/model.safetensors"
    assert Model.load(workspace.parent / model).header.config.width == 16
    assert not list(workspace.glob("runs/soft/.replacement"))


def test_resume_accepts_the_original_options(cli, workspace):
    command = "train", "--name", "x", "--encoder", "resnet18", "--precision", "fp32", *FAST_FLAGS
    assert (
        cli(*command, "--json").json()["best"] == cli(*command, "--resume", "--json").json()["best"]
    )
    assert "fp32 features" in cli("train", "--resume", "--precision", "bf16", status=1).err


def test_resume_rejects_a_damaged_model_file(cli, workspace):
    (workspace / "runs/soft/model.safetensors").write_bytes(b"junk")
    assert "model.safetensors is damaged" in cli("train", "--resume", status=1).err


def test_training_works_without_file_lock_support(cli, workspace, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_enolck)
    assert "no locks" in cli("train", *FAST_FLAGS, "--grid", 2).err


def test_config_file_accepts_quoted_numbers(cli, workspace):
    (workspace.parent / "c.toml").write_text('width = "32"\nepochs = "1"')
    assert "width 32" in cli("train", "--config", "c.toml").err


@pytest.mark.parametrize(
    "line", ['preset = ["a"]', "epochs = true", "reinforce_weight = 1", "lr = [1]"]
)
def test_config_file_error_names_the_invalid_setting(cli, workspace, line):
    (workspace.parent / "c.toml").write_text(line)
    assert line.split()[0].replace("_", "-") in cli("train", "--config", "c.toml", status=2).err


def test_warm_start_keeps_vocabulary_on_a_dataset_with_fewer_words(cli, trained, workspace):
    rows = [(scene.name, "a red circle") for scene in trained.scenes[:12]]
    table = write_table(workspace / "fewer.csv", [("image", "caption"), *rows])
    cli(
        "preprocess",
        "custom",
        table,
        "--images",
        trained.images,
        "--encoder",
        ENCODER,
        "--name",
        "fewer",
    )
    model_path = cli("train", "fewer", "--from", "soft", "--epochs", 1, "--json").json()["model"]
    assert (
        Model.load(workspace.parent / model_path).vocabulary
        == Model.load(trained.result.model).vocabulary
    )
