"""Build a single ONNX graph that maps pixels to token ids by greedy decoding.

torch exports two graphs: initialization, and one decoding step. An ONNX Loop repeats the step, so
the file size is independent of the caption length.
"""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from capcli.inference.search.constraints import SUPPRESSED_TOKENS
from capcli.models.decoders.interface import Context, State, TrainableDecoder
from capcli.models.inputs import Inputs
from capcli.models.model_file import ModelHeader
from capcli.progress import silence_logger
from capcli.text.vocabulary import END, RESERVED_COUNT, START

if TYPE_CHECKING:
    import onnx

_OPSET = 20


def build_metadata(header: ModelHeader) -> dict[str, Any]:
    """Return the preprocessing settings and the vocabulary that a user of the graph needs."""
    assert header.vocabulary
    return {
        "format_version": 1,
        "image": {"size": header.recipe.image_size, "interpolation": header.recipe.interpolation},
        "tokenizer": header.vocabulary.kind,
        "vocabulary": [""] * RESERVED_COUNT + header.vocabulary.list_token_bytes(),
    }


class _InitModule(nn.Module):
    def __init__(self, network: nn.Module, decoder: TrainableDecoder, pooled: bool) -> None:
        super().__init__()
        self.network, self.decoder, self.pooled = network, decoder, pooled

    def init_state(self, pixels: Tensor) -> tuple[Context, State]:
        rows = self.network(pixels).half()  # round as the feature store does
        return self.decoder.init_state(Inputs.from_rows(rows, self.pooled))

    def forward(self, pixels: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        context, state = self.init_state(pixels)
        return tuple(part for part in context if part is not None), state


class _StepModule(nn.Module):
    def __init__(self, decoder: TrainableDecoder, example_context: Context) -> None:
        super().__init__()
        self.decoder, self.is_present = decoder, [part is not None for part in example_context]

    def forward(self, token: Tensor, context: list[Tensor], state: list[Tensor]) -> tuple[Any, ...]:
        parts = iter(context)  # the mask is None, so it is not a graph input
        full_context = tuple(next(parts) if is_present else None for is_present in self.is_present)
        output = self.decoder(token.view(1, 1, 1), full_context, tuple(state))
        logits = self.decoder.compute_logits(output.outputs).flatten()
        ids = torch.arange(len(logits))
        banned = (ids == END) & (token == START)  # forbid empty captions
        for token_id in SUPPRESSED_TOKENS:
            banned = banned | (ids == token_id)
        next_token = logits.masked_fill(banned, -torch.inf).argmax()
        return next_token != END, next_token, *output.state


def build_greedy_graph(
    network: nn.Module,
    decoder: TrainableDecoder,
    pixels: Tensor,
    max_length: int,
    pooled: bool = False,
) -> onnx.ModelProto:
    """Build the graph from `pixels` to `tokens`.

    `tokens` ends with the end token, unless it reaches `max_length`.
    """
    from onnx import TensorProto, helper

    init_module = _InitModule(network, decoder, pooled).eval().requires_grad_(False)
    context, state = init_module(pixels)
    # A cache is initially empty, but an example of length 0 or 1 would make its length static.
    dynamic_shapes = [
        {part.shape.index(0): torch.export.Dim.AUTO} if 0 in part.shape else {} for part in state
    ]
    example_state = [torch.zeros([size or 3 for size in part.shape]) for part in state]
    init_model = _export_module("start/", init_module, (pixels,))
    example = torch.tensor(START), list(context), example_state
    step_module = _StepModule(decoder, init_module.init_state(pixels)[0]).eval()
    step_model = _export_module(
        "step/", step_module, example, ({}, [{}] * len(context), dynamic_shapes)
    )

    init_outputs = [value.name for value in init_model.graph.output]
    token, *other_inputs = step_model.graph.input
    condition, next_token, *next_state = step_model.graph.output
    loop_variables = [token, *other_inputs[len(context) :]]
    for value in (*loop_variables[1:], *next_state):
        value.type.tensor_type.ClearField("shape")
    context_nodes = [
        helper.make_node("Identity", [outer], [inner.name])
        for outer, inner in zip(init_outputs, other_inputs[: len(context)], strict=False)
    ]
    make_value_info = helper.make_tensor_value_info
    body = helper.make_graph(
        [
            *context_nodes,
            *step_model.graph.node,
            helper.make_node("Identity", [next_token.name], ["written"]),
        ],
        "step",
        [
            make_value_info("turn", TensorProto.INT64, []),
            make_value_info("going", TensorProto.BOOL, []),
            *loop_variables,
        ],
        [condition, next_token, *next_state, make_value_info("written", TensorProto.INT64, [])],
    )
    constants = [
        helper.make_tensor("longest", TensorProto.INT64, [], [max_length]),
        helper.make_tensor("begin", TensorProto.BOOL, [], [True]),
        helper.make_tensor("first_token", TensorProto.INT64, [], [START]),
    ]
    loop = helper.make_node(
        "Loop",
        [*(constant.name for constant in constants), *init_outputs[len(context) :]],
        [*(f"last/{value.name}" for value in loop_variables), "tokens"],
        body=body,
    )
    graph = helper.make_graph(
        [
            helper.make_node("Identity", ["pixels"], [init_model.graph.input[0].name]),
            *init_model.graph.node,
            loop,
        ],
        "caption",
        [helper.make_value_info("pixels", init_model.graph.input[0].type)],
        [helper.make_tensor_value_info("tokens", TensorProto.INT64, ["length"])],
        [*constants, *init_model.graph.initializer, *step_model.graph.initializer],
    )
    return helper.make_model(
        graph,
        opset_imports=init_model.opset_import,
        ir_version=init_model.ir_version,
        producer_name="capcli",
    )


def _export_module(
    prefix: str, module: nn.Module, example_inputs: tuple, dynamic_shapes: Any = None
) -> onnx.ModelProto:
    from onnx import compose

    with silence_logger("torch.onnx"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            example_inputs,
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    exported = program.model_proto
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # stack traces, which contain local paths
    return compose.add_prefix(exported, prefix, inplace=True)
