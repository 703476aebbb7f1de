"""`export`: writes a model and its encoder as one ONNX file."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from capcli.api.keywords import expand_options
from capcli.config.inference import ExportOptions
from capcli.config.options import to_list
from capcli.config.task import CAPTIONS
from capcli.errors import CapcliError, UsageError, check_extra
from capcli.features.provider import Environment
from capcli.inference.onnx_graph import build_greedy_graph, build_metadata
from capcli.models.model_file import Model, ModelHeader
from capcli.outputs.overwrite_guard import Outputs
from capcli.training.model_vocabulary import UNFILTERED_VOCABULARY_WARNING
from capcli.training.terms import read_terms
from capcli.workspace.layout import STARTER_SMALL_PATH, Workspace

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, minus a margin for the graph


@dataclass(frozen=True)
class ExportResult:
    """The ONNX file's path and size, its input size in pixels, and the model's terms of use."""

    output: Path
    bytes: int
    image_size: int
    terms: tuple[str, ...]


@expand_options(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Write one ONNX file that maps pixels to the token ids of a greedy caption.

    Args:
        output: The path of the .onnx file.
        model: A run name or model file. Defaults to the most recent model, then starter-small.

    Raises:
        CapcliError: The model cannot be exported, or `output` cannot be written.
    """
    output, workspace = Path(options.output), Workspace(options.workspace)
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UsageError(f"--output {output} must be an .onnx file.")
    check_extra("onnx", "onnxscript", "Export")
    (path,) = workspace.find_models(
        to_list(options.model), options.reporter, fallback=STARTER_SMALL_PATH
    )
    if isinstance(path, str) or ModelHeader.read(path).language_hash:
        raise UsageError(
            "A pretrained model cannot be exported. Specify one that was trained from scratch, "
            "such as starter-small."
        )
    outputs = Outputs([path, options.encoder_weights], options.overwrite)
    outputs.check_path(output)

    model = Model.load(path).adapt_to_task(CAPTIONS)
    recipe = model.header.recipe
    if recipe.is_bag:
        raise UsageError(
            f"An exported graph takes one image, and this model reads {recipe.input_type}."
        )
    network = (
        Environment(workspace, options.encoder_weights)
        .load_network(recipe, model.tuned_weights)
        .float()
    )
    if (
        sum(weight.nbytes for module in (network, model.decoder) for weight in module.parameters())
        > _MAX_WEIGHT_BYTES
    ):
        raise CapcliError(
            "The weights exceed the 2 GB limit of an ONNX file. Choose a smaller encoder."
        )
    with options.reporter.task("Exporting", None):
        pixels = torch.zeros(1, recipe.image_size, recipe.image_size, 3, dtype=torch.uint8)
        max_length = model.header.longest_caption
        graph = build_greedy_graph(network, model.decoder, pixels, max_length, recipe.pooled)
    terms = read_terms(path)
    for key, value in (build_metadata(model.header) | {"terms": terms}).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    outputs.write(output, graph.SerializeToString())
    if model.header.has_unfiltered_vocabulary:
        options.reporter.note(UNFILTERED_VOCABULARY_WARNING)
    return ExportResult(output, output.stat().st_size, recipe.image_size, terms)
