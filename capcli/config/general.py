"""Options that most commands share."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, SkipValidation

from capcli.config.options import Help, Options, PathLike
from capcli.progress import SILENT, Reporter


def _convert_path_to_str(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


EncoderWeights = Annotated[
    PathLike | None,
    BeforeValidator(_convert_path_to_str),
    Help(
        "Path to local weights of the encoder or pretrained model, for offline use.", "downloaded"
    ),
]
ModelSources = Annotated[
    PathLike | Sequence[PathLike] | None,
    SkipValidation,
    Help(
        "Model to use: a run name, a model file, starter, starter-small or hf:NAME. Repeat "
        "the option for an ensemble.",
        "the most recent",
        ("--model", "-m"),
        cli_type=list[str],
    ),
]
ResultsFile = Annotated[
    PathLike | None,
    Help(
        "Write the top-ranked captions to a .json, .jsonl, .csv, .xlsx or .parquet file.",
        flags=("--output", "-o"),
    ),
]
DatasetName = Annotated[str | None, Help("Dataset name.", "the most recent")]


class ReporterOptions(Options):
    reporter: Annotated[Reporter, SkipValidation] = SILENT


class GeneralOptions(ReporterOptions):
    panel = "General"

    workspace: Annotated[
        PathLike | None,
        Help(
            "Workspace directory, which holds datasets, runs and features.",
            "$CAPCLI_WORKSPACE, or capcli-work",
        ),
    ] = None


class HardwareOptions(Options):
    panel = "General"

    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"],
        Help("Compute device. cuda is an NVIDIA GPU and mps is an Apple GPU."),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16"],
        Help("Floating-point precision. auto selects bf16 if the hardware supports it."),
    ] = "auto"


class LocalWeightsOptions(Options):
    panel = "General"

    encoder_weights: EncoderWeights = None


class OverwriteOptions(Options):
    panel = "General"

    overwrite: Annotated[
        bool, Help("Overwrite an existing output file that capcli did not write.")
    ] = False


class RuntimeOptions(LocalWeightsOptions, GeneralOptions, HardwareOptions):
    """Options of every command that runs an encoder or a model."""
