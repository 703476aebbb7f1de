"""Results are consistent across the available devices. These tests download nothing."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from scenes import render_scenes
from toy_models import VARIANTS, build_toy_decoder, make_decoding_config, make_inputs, move_inputs

import capcli
from capcli.config.training import Schedule
from capcli.inference.search import search
from capcli.models.inputs import Inputs, PaddedCaptions
from capcli.models.model_file import Model
from capcli.runtime.device import Runtime
from capcli.runtime.process_group import SINGLE_PROCESS
from capcli.training.loader import Batch
from capcli.training.objectives.cross_entropy import CrossEntropy
from capcli.training.step import TrainStep

IS_AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
ACCELERATORS = [
    pytest.param(name, marks=pytest.mark.skipif(not is_available, reason=f"no {name} device"))
    for name, is_available in IS_AVAILABLE.items()
]
parametrize_accelerators = pytest.mark.parametrize("device", ACCELERATORS)
parametrize_cuda = pytest.mark.parametrize("device", ACCELERATORS[:1])
NON_ENSEMBLE_VARIANTS = [name for name in VARIANTS if name != "ensemble"]


def generate_batches(device):
    """Yield random batches that alternate between two shapes."""
    rng = np.random.default_rng(0)
    for step in range(8):
        lengths = [[3 + step % 2, 1], [2]]
        captions = [
            [rng.integers(4, 7, length).tolist() for length in image_lengths]
            for image_lengths in lengths
        ]
        features = torch.from_numpy(rng.normal(size=(2, 4, 8))).half()
        yield Batch(Inputs(features), PaddedCaptions.from_tokens(captions), 3).map(
            lambda tensor: tensor.to(device)
        )


def build_train_step(device, decoder, precision="fp32", **settings):
    schedule = Schedule(lr=0.003, **settings)
    objective = CrossEntropy(copy.deepcopy(decoder), schedule).train()
    return TrainStep(objective, schedule, Runtime.select(device, precision), SINGLE_PROCESS)


@parametrize_accelerators
@pytest.mark.parametrize("variant", [name for name in NON_ENSEMBLE_VARIANTS if name != "hard"])
def test_train_steps_match_cpu(device, variant):
    decoder = build_toy_decoder(variant, weight_scale=1, doubly_stochastic=0.3)
    results = []
    for device_type in ("cpu", device):
        train_step = build_train_step(device_type, decoder)
        steps = [
            train_step(batch, (i + 1) / 10) for i, batch in enumerate(generate_batches(device_type))
        ]
        results.append(torch.stack(steps).cpu())
    torch.testing.assert_close(*results, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("variant", NON_ENSEMBLE_VARIANTS)
def test_loss_requires_no_host_synchronization(variant, monkeypatch):
    """Meta tensors have no values, so any operation that synchronizes with the host raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # unsupported on meta
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    decoder = build_toy_decoder(variant, dropout=0.1, doubly_stochastic=0.3).to("meta").train()
    loss, _ = CrossEntropy(decoder, Schedule(scheduled_sampling=0.5))(
        next(generate_batches("meta")), 0.5
    )
    loss.backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in decoder.parameters())


@parametrize_cuda
@pytest.mark.parametrize("variant", NON_ENSEMBLE_VARIANTS)
@pytest.mark.parametrize("scheduled_sampling", [0, 0.5])
def test_train_step_does_not_synchronize_with_gpu(device, variant, scheduled_sampling):
    decoder = build_toy_decoder(variant, dropout=0.1, doubly_stochastic=0.3)
    train_step = build_train_step(device, decoder, "bf16", scheduled_sampling=scheduled_sampling)
    prefetched_batches = list(generate_batches(device))
    for batch in prefetched_batches[:4]:  # warm-up: library initialization synchronizes
        train_step(batch, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [train_step(batch, 0.5) for batch in prefetched_batches[4:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(results).isfinite().all()


@parametrize_accelerators
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [{"beam": 1}, {"count": 4, "groups": 2, "no_repeat_ngram": 2}])
def test_search_matches_cpu(device, variant, options):
    decoder, options = build_toy_decoder(variant), make_decoding_config(**options)
    features = make_inputs(decoder, 12)
    expected = search(decoder, features, options, 6)
    for actual_beams, expected_beams in zip(
        search(decoder.to(device), move_inputs(features, device), options, 6), expected, strict=True
    ):
        assert actual_beams == [
            (tokens, pytest.approx(score, abs=2e-3)) for tokens, score in expected_beams
        ]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Scenes and an encoder with random weights, which suffices to distinguish colors."""
    directory = tmp_path_factory.mktemp("devices")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    save_file(network.state_dict(), directory / "weights.safetensors")
    return directory, render_scenes(directory, 160)


def preprocess_scenes(scenes, device):
    directory, _ = scenes
    encoder = {"encoder": "test_resnet", "encoder_weights": directory / "weights.safetensors"}
    capcli.preprocess("custom", directory / "captions.csv", image_size=64, device=device, **encoder)


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_end_to_end_pipeline_learns_colors(cli, scenes, device):
    def compute_color_accuracy(run_name, device):
        directory, rendered_scenes = scenes
        captions = capcli.Captioner.load(run_name, device=device).caption(
            [directory / scene.name for scene in rendered_scenes]
        )
        return np.mean(
            [
                scene.caption.split()[1] in caption
                for scene, caption in zip(rendered_scenes, captions, strict=True)
            ]
        )

    preprocess_scenes(scenes, device)
    capcli.train(name="first", width=32, epochs=16, lr=0.005, device=device)
    assert compute_color_accuracy("first", "cpu") > 0.8
    warm_start_options = {"start_from": "first", "epochs": 1, "device": device}
    capcli.train(name="last", objective="scst", finetune_encoder=True, **warm_start_options)
    assert compute_color_accuracy("last", device) > 0.8
    assert capcli.evaluate(model="last", device=device, sample=True, top_k=1).scores["BLEU-1"] > 70


@parametrize_cuda
def test_resumed_run_matches_uninterrupted_run(cli, scenes, device):
    class InterruptingReporter(capcli.Reporter):
        def epoch(self, entry):
            raise KeyboardInterrupt

    preprocess_scenes(scenes, device)
    settings = {"width": 32, "epochs": 3, "device": device, "precision": "fp32"}
    uninterrupted = capcli.train(name="uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        capcli.train(name="interrupted", reporter=InterruptingReporter(), **settings)
    resumed = capcli.train(name="interrupted", resume=True, **settings)
    weights = (Model.load(result.model).decoder.state_dict() for result in (uninterrupted, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)
