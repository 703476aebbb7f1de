import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from toy_models import build_toy_decoder, make_inputs

from capcli import Captioner
from capcli.config.decoding import DecodingConfig
from capcli.config.model import DECODERS
from capcli.inference.onnx_graph import build_greedy_graph
from capcli.inference.search import search
from capcli.text.vocabulary import END, RESERVED_COUNT, SubwordVocabulary, WordVocabulary


@pytest.mark.parametrize("decoder_name", DECODERS)
def test_onnx_graph_matches_greedy_search(decoder_name):
    decoder = build_toy_decoder(decoder_name, weight_scale=4)
    inputs = make_inputs(decoder, 30)
    features = inputs.features
    graph = build_greedy_graph(torch.nn.Identity(), decoder, features[:1], 5)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    actual = [
        tuple(session.run(None, {"pixels": image_features[None].numpy()})[0])
        for image_features in features
    ]
    expected = [best.tokens for (best,) in search(decoder, inputs, DecodingConfig(beam=1), 5)]
    assert actual == [(*tokens, END)[:5] for tokens in expected]
    assert len(set(actual)) > 1


def test_example_script_matches_captioner_output(cli, trained, workspace):
    cli("export", "--model", "soft", "--output", "model.onnx")
    onnx.checker.check_model("model.onnx")
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    images = [trained.images / scene.name for scene in trained.scenes[:12]]
    script = Path(__file__).parents[2] / "examples/caption_onnx.py"
    stdout = subprocess.check_output([sys.executable, script, "model.onnx", *images], text=True)
    assert stdout.splitlines() == Captioner.load(precision="fp32").caption(images, beam=1)


@pytest.mark.parametrize(
    ("vocabulary", "text"),
    [
        (WordVocabulary(tokens=("the", "café", "'s", "door")), "the café's door"),
        (SubwordVocabulary.learn(["no 결절, 3 µm\xad."], 270, 1), "No 결절 seen, 3 µm\xad."),
    ],
)
def test_token_spellings_concatenate_to_the_original_text(vocabulary, text):
    spelled = "".join(
        vocabulary.list_token_bytes()[i - RESERVED_COUNT] for i in vocabulary.encode(text)
    )
    assert spelled.encode("latin-1").decode().strip() == text


def test_export_rejects_an_output_without_the_onnx_suffix(cli, workspace):
    assert ".onnx" in cli("export", "--output", "photo.jpg", status=2).err
