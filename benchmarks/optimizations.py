"""Time each optimization against its reference implementation, alternating on the same inputs.

    python benchmarks/optimizations.py WORKSPACE [--precision fp32]

WORKSPACE holds the dataset flickr8k, with the default encoder.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from generated import generate_dataset
from timing import BENCHMARK_DIRECTORY, print_header, print_row

from capcli.config.decoding import DecodingConfig
from capcli.config.inference import DecodingOptions
from capcli.config.recipe import STARTER_BASE, EncoderChoice
from capcli.config.training import TrainSettings
from capcli.dataset.dataset_file import Dataset
from capcli.features.encoders.encoder import Encoder
from capcli.features.encoders.network import GridNetwork
from capcli.features.provider import Environment
from capcli.inference.predictions import Query
from capcli.inference.predictor import Predictor
from capcli.runtime.allocator import retain_freed_memory
from capcli.training.build_trainer import build_trainer, resolve_run_config
from capcli.workspace.layout import STARTER_SMALL_PATH, Workspace
from capcli.workspace.run import Run

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
from reference_implementations import REFERENCE_PATCHES, disable_optimization

STEPS = 30


def measure_seconds(work: Callable, batch: object, context=nullcontext) -> float:
    with context():
        start_time = time.perf_counter()
        work(batch)
        return time.perf_counter() - start_time


def compare_with_reference(
    optimization: str, label: str, work: Callable, inputs: Iterable, use_reference: Callable
) -> None:
    ratios = []
    for index, batch in enumerate(inputs):
        order = (nullcontext, use_reference) if index % 2 else (use_reference, nullcontext)
        durations = {context: measure_seconds(work, batch, context) for context in order}
        ratios.append(durations[use_reference] / durations[nullcontext])
    print_row(optimization, label, f"{np.median(ratios) - 1:+.0%}")


def time_training(
    environment: Environment, data: Dataset, optimizations: Iterable[str], decoder: str, width: int
) -> None:
    settings = TrainSettings(decoder=decoder, width=width)
    config = resolve_run_config(data, settings, None, None, environment)
    with tempfile.TemporaryDirectory() as directory:
        trainer = build_trainer(Run(Path(directory)), config, data, environment)
    epoch = partial(trainer.loader.training_set.plan_epoch, config.schedule.batch_size, 0)
    batches = trainer.loader.iterate_batches(
        [batch for index in range(9) for batch in epoch(index)]
    )
    step = partial(trainer.step, progress=0.5)
    for batch in islice(batches, STEPS):  # oneDNN compiles its kernels
        step(batch)
    label = f"A step of `{decoder}`, width {width}, {data.vocabulary.size:,} tokens"
    for optimization in optimizations:
        compare_with_reference(
            f"`{optimization}`",
            label,
            step,
            islice(batches, STEPS),
            partial(disable_optimization, optimization),
        )


def time_search(environment: Environment, data: Dataset) -> None:
    predictor, records = Predictor.load([STARTER_SMALL_PATH], environment), data.get_split("val")
    predictor.prepare_features(records)

    def search(part: list, **options: object) -> None:
        list(
            predictor.predict(
                map(Query.from_record, part),
                DecodingConfig.from_options(DecodingOptions(**options)),
            )
        )

    def sample_multinomial(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        samples = logits.softmax(-1).flatten(0, -2).multinomial(1, generator=generator)
        return samples.view(*logits.shape[:-1], 1)

    parts = [records[:500], records[500:]] * 4
    # glibc's setting is irreversible, so time the search before and after it.
    before = np.median([measure_seconds(search, part) for part in parts])
    retain_freed_memory()
    after = np.median([measure_seconds(search, part) for part in parts])
    print_row("`retain_freed_memory`", "Beam 3", f"{before / after - 1:+.0%}")
    use_reference = partial(patch, "capcli.inference.search.frontier._MIN_REMOVAL_FRACTION", 1)
    compare_with_reference(
        "Finished images leave the batch", "Beam 3", search, parts, use_reference
    )
    use_reference = partial(
        patch, "capcli.inference.search.sampling.sample_tokens", sample_multinomial
    )
    compare_with_reference(
        "`sample_tokens`", "Sampling", partial(search, sample=True, seed=0), parts, use_reference
    )


def time_encoder(environment: Environment, data: Dataset) -> None:
    def load(_: object = None) -> Encoder:
        return Encoder(environment.load_network(data.header.recipes[0], {}), environment.runtime)

    encoders = {"current": load()}
    with patch("capcli.features.encoders.encoder.fold_batch_norms", lambda network, _: network):
        use_reference = partial(patch.dict, encoders, current=load())
    pixels = np.random.default_rng(0).integers(0, 256, (STEPS, 8, 224, 224, 3), np.uint8)
    compare_with_reference(
        "`fold_batch_norms`",
        "Encoding",
        lambda p: encoders["current"].encode(p),
        pixels,
        use_reference,
    )
    use_reference = partial(
        patch, "capcli.features.encoders.from_timm._SkipRandomInit", nullcontext
    )
    compare_with_reference(
        "`_SkipRandomInit`", "Loading the encoder", load, range(6), use_reference
    )


def time_vision_tower(environment: Environment) -> None:
    encoder = Encoder(GridNetwork(EncoderChoice(encoder=STARTER_BASE)), environment.runtime)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 1, 512, 512, 3), np.uint8)
    target = "capcli.features.encoders.vision_language.is_fused_attention_slow"
    use_reference = partial(patch, target, lambda query: False)
    compare_with_reference(
        "`is_fused_attention_slow`", "Encoding for SmolVLM", encoder.encode, pixels, use_reference
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    options = parser.parse_args()
    workspace = Workspace(options.workspace)
    data = Dataset.load(workspace.get_dataset_path("flickr8k"))
    environment = Environment(workspace, device="cpu", precision=options.precision)
    print_header("Optimization", "Work", f"Speedup on {environment.runtime}")
    time_search(environment, data)
    time_training(environment, data, REFERENCE_PATCHES, "soft", 256)
    time_training(environment, data, ["Packing", "apply_dropout"], "transformer", 256)
    with tempfile.TemporaryDirectory() as directory:  # the width and vocabulary of a run on COCO
        large = replace(environment, workspace=Workspace(directory))
        generate_dataset(large.workspace, "large", training=2000, holdout_count=20, words=10_000)
        generated = Dataset.load(large.workspace.get_dataset_path("large"))
        time_training(large, generated, REFERENCE_PATCHES, "soft", 512)
    time_encoder(environment, data)
    time_vision_tower(environment)


if __name__ == "__main__":
    main()
