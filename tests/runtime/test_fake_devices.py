"""Training and decoding on simulated CUDA and MPS devices, and device selection."""

import sys
import warnings

import pytest
import torch
from fake_device import simulate_device
from recording_reporter import RecordingReporter
from scenes import ENCODER, render_scenes, write_table
from toy_models import VARIANTS, build_toy_decoder, make_decoding_config, make_inputs, move_inputs

import capcli
from capcli.config.model import DECODERS
from capcli.errors import CapcliError
from capcli.inference.search import search
from capcli.runtime.allocator import retain_freed_memory
from capcli.runtime.device import Runtime
from capcli.runtime.process_group import ProcessGroup

parametrize_fake_devices = pytest.mark.parametrize("device", ["cuda", "mps"])
SMALL_ENCODER_OPTIONS = {
    "encoder": ENCODER,
    "image_size": 96,
    "grid": 2,
}  # a 3 x 3 grid is not divisible by 2


@pytest.fixture(scope="module")
def small_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    scenes = render_scenes(directory, 12)
    common_options = {"workspace": directory / "work", "precision": "fp32"}
    rows = [(scene.name, "which shape", scene.caption.split()[2]) for scene in scenes]
    questions = write_table(directory / "questions.csv", [("image", "question", "answer"), *rows])
    capcli.preprocess("vqa", questions, **SMALL_ENCODER_OPTIONS, **common_options)
    capcli.preprocess(
        "custom", directory / "captions.csv", **SMALL_ENCODER_OPTIONS, **common_options
    )
    return directory / scenes[0].name, common_options


def test_fake_device_rejects_unsupported_operations():
    with simulate_device("mps"):
        weight = torch.ones(3, device="mps", requires_grad=True)
        weight.sum().backward()
        assert (weight.device.type, weight.grad.tolist()) == ("mps", [1, 1, 1])
        for operation, message in (
            (lambda: torch.nn.utils.clip_grad_norm_([weight], 1, foreach=True), "foreach"),
            (lambda: weight + torch.ones(3), "two devices"),
            (weight.double, "float64"),
            (
                lambda: torch.nn.functional.adaptive_avg_pool2d(weight.expand(1, 3, 3), 2),
                "divisible",
            ),
        ):
            with pytest.raises((RuntimeError, TypeError), match=message):
                operation()


@parametrize_fake_devices
@pytest.mark.parametrize("decoder", DECODERS)
def test_each_decoder_trains_and_evaluates(small_workspace, device, decoder):
    _, common_options = small_workspace
    settings = {"decoder": decoder, "width": 16, "epochs": 1, "scheduled_sampling": 0.3}
    with simulate_device(device) as executed_ops:
        first = capcli.train("custom", device=device, **settings, **common_options)
        capcli.train(
            start_from=first.model, objective="scst", epochs=1, device=device, **common_options
        )
        actual = capcli.evaluate(model=first.model, device=device, **common_options)
    assert {"_fused_adamw_", "_softmax"} <= executed_ops
    expected = capcli.evaluate(model=first.model, device="cpu", **common_options)
    assert actual.perplexity == pytest.approx(expected.perplexity, rel=1e-3)


@parametrize_fake_devices
def test_question_model_with_finetuned_encoder_matches_cpu(small_workspace, device):
    image, common_options = small_workspace
    device_options = common_options | {"device": device}
    with simulate_device(device) as executed_ops:
        first = capcli.train("vqa", width=16, epochs=1, **device_options)
        tuned = capcli.train(
            start_from=first.model, finetune_encoder=True, epochs=1, **device_options
        )
        answer = capcli.Answerer.load(tuned.model, **device_options).ask(
            image, "which shape", attention=True
        )
    assert "convolution_backward" in executed_ops
    expected = capcli.Answerer.load(tuned.model, device="cpu", **common_options).ask(
        image, "which shape"
    )
    assert answer.log_prob == pytest.approx(expected.log_prob, abs=1e-2)


@parametrize_fake_devices
def test_adapter_model_trains_and_evaluates(small_workspace, tiny_vlm, device):
    image, common_options = small_workspace
    device_options = common_options | {"device": device}
    with simulate_device(device):
        first = capcli.train("custom", start_from=f"hf:{tiny_vlm}", epochs=1, **device_options)
        capcli.train(start_from=first.model, objective="scst", epochs=1, **device_options)
        actual = capcli.evaluate(model=first.model, **device_options)
        next(capcli.Captioner.load(first.model, **device_options).stream([image], attention=True))
    expected = capcli.evaluate(model=first.model, device="cpu", **common_options)
    assert actual.perplexity == pytest.approx(expected.perplexity, rel=1e-3)


@parametrize_fake_devices
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "options",
    [{"count": 4, "groups": 2, "no_repeat_ngram": 2}, {"sample": True, "top_k": 2, "top_p": 0.01}],
)
def test_search_matches_cpu(device, variant, options):
    decoder, options = build_toy_decoder(variant), make_decoding_config(**options)
    features = make_inputs(decoder, 5)
    expected = search(decoder, features, options, 4)
    with simulate_device(device):
        runtime = Runtime.select(device)
        with runtime.enter_forward_context():
            actual = search(
                decoder.to(runtime.device), move_inputs(features, runtime.device), options, 4
            )
    for actual_beams, expected_beams in zip(actual, expected, strict=True):
        assert actual_beams == [
            (tokens, pytest.approx(score, abs=1e-3)) for tokens, score in expected_beams
        ]


def warn_outdated_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("is_available", "cause"),
    [(lambda: True, "no kernel image"), (warn_outdated_driver, "too old")],
)
def test_unusable_gpu_falls_back_to_cpu_with_warning(monkeypatch, is_available, cause):
    def fail_kernel_launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail_kernel_launch)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    notes = RecordingReporter()
    assert Runtime.select(reporter=notes).device.type == "cpu"
    assert "GPU cannot be used" in notes[0] and cause in notes[0]
    with pytest.raises(CapcliError, match="--device cpu"):
        Runtime.select("cuda")


def test_mps_is_not_selected_under_torchrun(monkeypatch):
    monkeypatch.setattr(ProcessGroup, "gather", lambda self, function: [function()])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with simulate_device("mps"):
        assert Runtime.select().device.type == "mps"
        assert Runtime.select(process_group=ProcessGroup(0, 2)).device.type == "cpu"


def test_allocator_tuning_skips_libc_detection_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr("platform.libc_ver", lambda: pytest.fail("libc_ver can raise on Windows"))
    retain_freed_memory()


@pytest.mark.parametrize(
    ("error", "expected_prefix"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "The GPU failed"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "Out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory"),
    ],
)
def test_device_error_is_reported_by_category(cli, monkeypatch, error, expected_prefix):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(Runtime, "select", raise_error)
    assert cli("--version", status=1).err.startswith(f"Error: {expected_prefix}")
