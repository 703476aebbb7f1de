"""The library in a host program: typed keywords, thread safety, and no global side effects."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer
from scenes import ENCODER

import capcli
from capcli.cli.app import app

HOST_PROGRAM = """
import logging, sys, warnings
import timm, torch, torch._dynamo, transformers, onnxscript, matplotlib.figure, chardet
from PIL import Image
import capcli

def get_process_state():
    Image.init()
    loggers = [logging.getLogger(name).level for name in ("transformers", "torch.onnx")]
    bars = transformers.logging.is_progress_bar_enabled()
    return torch.get_rng_state().tolist(), warnings.filters[:], loggers, bars, sorted(Image.OPEN)

sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained("vit")
transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and "mallopt" in details and 1 / 0)
before = get_process_state()
for encoder in ("hf:vit", sys.argv[2]):
    capcli.preprocess("custom", sys.argv[1], encoder=encoder, limit=4)
capcli.train(width=8, epochs=1)
capcli.evaluate(sample=True)
capcli.export("m.onnx")
print([a == b for a, b in zip(before, get_process_state())])
"""


def test_library_preserves_host_rng_warning_filters_and_logging(trained, tmp_path):
    command = [sys.executable, "-c", HOST_PROGRAM, trained.images / "captions.csv", ENCODER]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == str([True] * 5)


def test_captioner_is_thread_safe_with_different_options(cli, trained, workspace):
    cli("train", "--name", "hard", "--decoder", "hard", "--width", 16, "--epochs", 1)
    captioner = capcli.Captioner.load("hard", "soft")
    images = [trained.images / scene.name for scene in trained.scenes[:6]]

    def compute_log_probs(one_location):
        return [
            prediction.best.log_prob
            for prediction in captioner.stream(images, one_location=one_location)
        ]

    expected = [compute_log_probs(False), compute_log_probs(True)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_log_probs, [False, True] * 6)) == expected * 6
    assert expected[0] != expected[1]


@pytest.mark.parametrize("name", ["train", "export"])
def test_command_flags_match_function_keywords(name):
    flags = {parameter.name for parameter in typer.main.get_command(app).commands[name].params}
    assert flags - {"as_json"} == set(inspect.signature(getattr(capcli, name)).parameters) - {
        "reporter"
    }


def test_help_shows_option_range(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert "At least 1, at most 4." in " ".join(cli("train", "--help").out.replace("│", "").split())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: capcli.train(layers=5), "--layers 5"),
        (lambda: capcli.train(decoder="lstm"), "Choose from soft"),
        (lambda: capcli.train(epoch=3), "--epoch"),
        (lambda: capcli.preprocess("coco", group_by="patient"), "does not apply to coco"),
    ],
)
def test_invalid_keyword_raises_usage_error(call, message):
    with pytest.raises(capcli.CapcliError, match=message):
        call()
