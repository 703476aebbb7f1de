"""Estimate the strong preset's duration from its FLOP count and the measured device speed."""

import math
import time
from statistics import median

import torch

from capcli.config.recipe import EncoderChoice
from capcli.config.training import TrainSettings
from capcli.dataset.dataset_file import Dataset
from capcli.features.extraction import count_unencoded
from capcli.features.provider import Environment
from capcli.runtime.device import Runtime
from capcli.training.defaults import choose_model, choose_schedule
from capcli.training.objectives.self_critical import SAMPLES_PER_IMAGE

# Costs, as the GFLOP of large matrix multiplications that take equally long on a CPU.
_GFLOP_PER_IMAGE, _GFLOP_PER_TOKEN, _GFLOP_PER_SAMPLED_TOKEN = 60.0, 0.04, 0.06


def forecast_duration(
    dataset: Dataset, settings: TrainSettings, run_count: int, environment: Environment
) -> str:
    """Return a message with the estimated time to encode images and train `run_count` runs."""
    runtime, training = environment.runtime, dataset.get_split("train")
    schedule = choose_schedule(settings, choose_model(settings, dataset), dataset)
    choice = EncoderChoice(**settings.get_explicit_options(EncoderChoice))
    unencoded_count = count_unencoded(dataset.records, choice, environment)
    sample = [text for r in training[:: len(training) // 500 + 1] for text in r.captions]
    mean_length = sum(len(dataset.vocabulary.encode(text)) + 1 for text in sample) / max(
        1, len(sample)
    )
    token_count = (
        mean_length * dataset.header.captions["train"] * (schedule.epochs - schedule.scst_epochs)
    )
    sampled_token_count = mean_length * SAMPLES_PER_IMAGE * len(training) * schedule.scst_epochs
    gflops = _measure_gflops(runtime) * environment.process_group.world_size
    encoding_seconds = unencoded_count * _GFLOP_PER_IMAGE / gflops
    training_seconds = (
        run_count
        * (_GFLOP_PER_TOKEN * token_count + _GFLOP_PER_SAMPLED_TOKEN * sampled_token_count)
        / gflops
    )
    if runtime.device.type != "cpu":  # a lower bound: small batches underutilize an accelerator
        return (
            f"This will take at least {_format_duration(encoding_seconds + training_seconds)}, "
            f"with {unencoded_count:,} images to encode."
        )
    return (
        f"This will take roughly {_format_duration(encoding_seconds + training_seconds)}: "
        f"{_format_duration(encoding_seconds)} to encode {unencoded_count:,} images, "
        f"and {_format_duration(training_seconds)} to train. "
        "If it is interrupted, continue with --resume."
    )


def _measure_gflops(runtime: Runtime) -> float:
    matrix, durations = torch.ones(1024, 1024, device=runtime.device), []
    for _ in range(9):
        start_time = time.perf_counter()
        with runtime.enter_forward_context():
            torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * 1024**3 / 1e9 / median(durations)


def _format_duration(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} min" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
