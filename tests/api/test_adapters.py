"""End-to-end tests of pretrained models, with and without LoRA adapters."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from scenes import render_scenes, write_table
from tiny_vlm import save_tiny_vlm

import capcli
from capcli.features.encoders.encoder import Encoder
from capcli.features.store import cache
from capcli.training.step import TrainStep

FAST_OPTIONS = {"epochs": 2, "batch_size": 16, "lr": 0.01, "precision": "fp32"}


@pytest.fixture(scope="module")
def adapter_setup(tmp_path_factory, tiny_vlm):
    directory, base = tmp_path_factory.mktemp("adapted"), f"hf:{tiny_vlm}"
    scenes, shared_options = render_scenes(directory, 240), {"workspace": directory / "capcli-work"}
    rows = [
        (scene.name, question, scene.caption.split()[word_index])
        for scene in scenes[:60]
        for word_index, question in ((0, "which article"), (1, "colour"))
    ]
    table = write_table(directory / "questions.csv", [("image", "question", "answer"), *rows])
    shared_options |= {"precision": "fp32"}
    capcli.preprocess("custom", directory / "captions.csv", encoder=base, **shared_options)
    capcli.preprocess("vqa", table, encoder=base, **shared_options)
    run = capcli.train("custom", start_from=base, **FAST_OPTIONS | shared_options | {"epochs": 12})
    return SimpleNamespace(base=base, photo=directory / scenes[0].name, run=run, **shared_options)


@pytest.fixture
def workspace(adapter_setup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(adapter_setup.workspace, tmp_path / "capcli-work")


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of images in each call of `Encoder.encode`."""
    counts, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda encoder, images: counts.append(len(images)) or encode(encoder, images),
    )
    return counts


def test_adapters_train_on_stored_features_and_are_the_only_saved_weights(
    cli, adapter_setup, workspace, encoded_counts
):
    base_result = cli(
        "evaluate", "custom", "-m", adapter_setup.base, "--max-length", 5, "--json"
    ).json()
    adapter_result = cli("evaluate", "custom", "--report", "report.html", "--json").json()
    assert base_result["scores"]["BLEU-1"] < 20 and adapter_result["scores"]["BLEU-2"] > 60
    assert "pretrained:" in adapter_result["signature"] and not encoded_counts
    names = {
        n for n in load_file(adapter_setup.run.model) if not n.endswith(("_images", "_hashes"))
    }
    assert {name.rpartition(".")[2] for name in names} == {"down", "up"}
    assert adapter_setup.base[3:].encode() not in adapter_setup.run.model.read_bytes()
    assert "lora" in cli("info", "custom-lora").out
    assert cli("store", "prune", "--yes") and cli("evaluate", "custom") and not encoded_counts


def test_caption_adapters_are_disabled_for_questions(cli, adapter_setup, workspace, encoded_counts):
    base_result, adapter_result = (
        cli("ask", adapter_setup.photo, "why", "-m", model)
        for model in (adapter_setup.base, "custom-lora")
    )
    assert base_result.out == adapter_result.out and "runs without adapters" in adapter_result.err
    result = capcli.train("vqa", start_from="custom-lora", **FAST_OPTIONS | {"epochs": 10})
    assert result.best["accuracy"] > 60 and not encoded_counts
    assert cli("ask", adapter_setup.photo, "which article").out == "a\n"
    choice_result = cli(
        "ask", adapter_setup.photo, "which article", "--choice", "a", "--choice", "red", "--json"
    )
    assert choice_result.json()["choices"]["a"] > 0.5


def test_adapters_support_self_critical_training_and_ensembles(cli, adapter_setup, workspace):
    cli("train", "--from", "custom-lora", "--objective", "scst", "--epochs", 1, "--batch-size", 32)
    (epoch,) = map(json.loads, (workspace / "runs/custom-scst/history.jsonl").open())
    assert epoch["reward"] > 0 and epoch["gradient_norm"] > 0
    captioner = capcli.Captioner.load("custom-scst", "custom-lora", adapter_setup.base)
    assert len({id(model.base) for model in captioner.predictor.models}) == 1
    assert captioner.caption(adapter_setup.photo).startswith("a ")
    assert (
        "one vocabulary"
        in cli(
            "caption", adapter_setup.photo, "-m", "custom-lora", "-m", "starter-small", status=1
        ).err
    )


def test_resumed_adapter_training_matches_uninterrupted_run(adapter_setup, workspace, monkeypatch):
    uninterrupted = capcli.train(
        "custom", start_from=adapter_setup.base, name="uninterrupted", prompt="a", **FAST_OPTIONS
    )
    calls, step = [], TrainStep.__call__

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == 17:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        capcli.train(
            "custom", start_from=adapter_setup.base, name="interrupted", prompt="a", **FAST_OPTIONS
        )
    resumed = capcli.train(name="interrupted", resume=True, precision="fp32")
    assert resumed.best_epoch == 2
    torch.testing.assert_close(load_file(resumed.model), load_file(uninterrupted.model))


def test_adapter_training_supports_image_size_and_encoder_finetuning(cli, adapter_setup, workspace):
    flags = "--image-size", 32, "--finetune-encoder", "--epochs", 1, "--lr", 0.01
    model = cli("train", "custom", "--from", adapter_setup.base, *flags, "--json").json()["model"]
    assert any(name.startswith("encoder/connector") for name in load_file(model))
    (prediction,) = capcli.Captioner.load(model).stream([adapter_setup.photo], attention=True)
    assert prediction.best.attention.views[0].shape[1:] == (2, 2)


@pytest.mark.parametrize(
    "options",
    [
        ["--beam", 4, "--groups", 2, "--length-penalty", 1, "--no-repeat-ngram", 1],
        ["--sample", "--top-k", 5, "--top-p", 0.9, "--temperature", 0.5, "--seed", 1],
    ],
)
def test_every_command_accepts_prompt_and_decoding_options(cli, adapter_setup, workspace, options):
    flags = "-m", adapter_setup.base, "--min-length", 6, "--max-length", 6, *options, "--json"
    for command, key in (
        (["caption", adapter_setup.photo, "--attention", "maps"], "log_prob"),
        (["ask", adapter_setup.photo, "why"], "log_prob"),
        (["evaluate", "custom", "--against", "custom-lora"], "perplexity"),
    ):
        first, repeated, other_prompt = (
            cli(*command, *flags, "--prompt", prompt).json()[key] for prompt in "aab"
        )
        assert first == repeated != other_prompt
    assert "prompt:'b'" in cli("evaluate", "vqa", *flags, "--prompt", "b").json()["signature"]
    assert list(Path("maps").glob("*.png"))


@pytest.mark.parametrize("has_workspace", [False, True])
def test_repeated_queries_reuse_cached_features(
    cli, adapter_setup, tmp_path, encoded_counts, has_workspace
):
    render_scenes(tmp_path / "new", 3, seed=7 + has_workspace)
    if has_workspace:
        Path("capcli-work").mkdir()
    flags = "-m", adapter_setup.base, "--max-length", 4
    first = cli("caption", "new", *flags).out
    cli("ask", next(Path("new").glob("*.png")), "what is it", *flags)
    assert cli("caption", "new", *flags).out == first and sum(encoded_counts) == 3
    assert Path("capcli-work").exists() == Path("capcli-work/features").exists() == has_workspace


def test_full_cache_keeps_the_newest_features(
    cli, adapter_setup, tmp_path, encoded_counts, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    old, new = (tmp_path / scene.name for scene in render_scenes(tmp_path, 2))
    for photo in (old, new, new, old):
        cli("caption", photo, "-m", adapter_setup.base, "--max-length", 2)
    assert (
        sum(encoded_counts) == 3 and len(list(tmp_path.glob("cache/capcli/features/*/*.h5"))) == 1
    )


def test_captioning_succeeds_with_an_unwritable_store(cli, adapter_setup):
    Path("file").touch()
    result = cli(
        "caption", adapter_setup.photo, "-m", adapter_setup.base, "--workspace", "file/work"
    )
    assert result.out and "Cannot cache" in result.err


def test_adapters_load_their_base_model_and_reject_another(cli, adapter_setup, tmp_path):
    command = "caption", adapter_setup.photo, "-m", adapter_setup.run.model
    assert "--encoder-weights" in cli(*command, status=1).err
    assert cli(*command, "--encoder-weights", adapter_setup.base[3:]).out.startswith("a ")
    other_base = save_tiny_vlm(tmp_path / "other", seed=1)
    assert "differ from those" in cli(*command, "--encoder-weights", other_base, status=1).err


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("train --from custom-lora --width 64", "--width does not apply"),
        ("train --rank 4", "--rank needs a pretrained model"),
        ("train --from custom-lora --rank 4", "cannot change --rank (8, not 4)"),
        ("train --from BASE --encoder resnet18.a1_in1k", "cannot change --encoder"),
        ("train --from BASE --image-size 40", "a multiple of 16"),
        ("train --name custom-lora --resume --layers 2", "--layers does not apply"),
        ("caption PHOTO -m starter-small --prompt hello", "--prompt needs a pretrained model"),
        ("ask PHOTO what -m BASE --choice a --choice b --beam 5", "--beam does not apply"),
        ("export -m custom-lora", "cannot be exported"),
        ("caption PHOTO -m hf:llava", "only the Idefics3 and SmolVLM family"),
        ("caption PHOTO -m hf:lacking", "is missing 1 of its weights"),
        ("caption PHOTO -m hf:./absent", "is not a directory"),
        ("caption PHOTO -m hf:empty", "all the files"),
    ],
)
def test_unsupported_command_fails_with_a_specific_error(
    adapter_setup, workspace, cli, command, expected_error
):
    for name in ("empty", "llava"):
        Path(name).mkdir()
    Path("llava/config.json").write_text('{"model_type": "llava"}')
    file = shutil.copytree(adapter_setup.base[3:], Path("lacking")) / "model.safetensors"
    save_file({n: w.clone() for n, w in load_file(file).items() if "lm_head" not in n}, file)
    arguments = [
        {"BASE": adapter_setup.base, "PHOTO": adapter_setup.photo}.get(w, w)
        for w in command.split()
    ]
    assert expected_error in cli(*arguments, status=(1, 2)).err


def test_truncation_at_the_default_max_length_is_reported(cli, adapter_setup, monkeypatch):
    for module in ("model_file", "loading"):
        monkeypatch.setattr(f"capcli.models.{module}.MAX_REPLY_LENGTH", 1)
    for command in (["caption", adapter_setup.photo], ["ask", adapter_setup.photo, "why"]):
        assert "--max-length" in cli(*command, "-m", adapter_setup.base).err
        assert "--max-length" not in cli(*command, "-m", adapter_setup.base, "--max-length", 1).err


def test_adapters_record_their_base_model_when_another_has_the_same_vision_tower(
    cli, adapter_setup, workspace
):
    file = shutil.copytree(adapter_setup.base[3:], Path("sibling")) / "model.safetensors"
    save_file({n: w * (2 if "lm_head" in n else 1) for n, w in load_file(file).items()}, file)
    cli("train", "custom", "--from", "hf:sibling", "--epochs", 1, "--batch-size", 64, "--name", "s")
    assert "pretrained:sibling@" in cli("evaluate", "-m", "s", "--json").json()["signature"]


def test_token_limit_error_names_the_record(cli, adapter_setup):
    Path("long.csv").write_text(f"image,caption\n{adapter_setup.photo},{'xy ' * 1000}")
    cli("preprocess", "custom", "long.csv", "--encoder", adapter_setup.base)
    error = cli("train", "--from", adapter_setup.base, status=1).err
    assert "at most 2,048" in error and adapter_setup.photo.name in error


def test_custom_code_in_a_model_directory_is_never_executed(cli, adapter_setup):
    directory = shutil.copytree(adapter_setup.base[3:], Path("with_code"))
    (directory / "custom.py").write_text("open('ran', 'w')")
    auto_classes = [
        "AutoConfig",
        "AutoModelForImageTextToText",
        "AutoProcessor",
        "AutoImageProcessor",
    ]
    for file in directory.glob("*config.json"):
        fields = json.loads(file.read_text()) | {
            "auto_map": dict.fromkeys(auto_classes, "custom.Model")
        }
        file.write_text(json.dumps(fields))
    assert (
        cli("caption", adapter_setup.photo, "-m", "hf:with_code").out and not Path("ran").exists()
    )
