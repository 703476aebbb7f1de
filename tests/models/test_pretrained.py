"""Compare a pretrained model's tokens, losses and gradients with transformers and peft."""

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from tiny_vlm import IMAGE_SIZE, build_reference_inputs, save_tiny_vlm
from toy_models import build_toy_decoder, make_decoding_config, make_inputs

from capcli import Answerer, Captioner
from capcli.config.recipe import STARTER_BASE, EncoderChoice
from capcli.config.training import Schedule
from capcli.errors import UsageError
from capcli.features.encoders import vision_language
from capcli.features.encoders.network import GridNetwork
from capcli.features.provider import Environment
from capcli.inference.search import search
from capcli.models.decoders.pretrained import PretrainedDecoder
from capcli.models.inputs import Inputs, PaddedCaptions, pad_prompts
from capcli.models.layers.lora import ALPHA, LoRA
from capcli.models.loading import load_model
from capcli.text.vocabulary import RESERVED_COUNT
from capcli.training.loader import Batch
from capcli.training.objectives.cross_entropy import CrossEntropy
from capcli.training.objectives.self_critical import SelfCritical
from capcli.workspace.layout import Workspace

ON_CPU = {"device": "cpu", "precision": "fp32"}


def load_reference_model(source):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(source)


def make_block_images(count, size=IMAGE_SIZE):
    cells = np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return [Image.fromarray(pixels).resize((size, size)) for pixels in cells]


def generate_reference_tokens(model, processor, image, message, length):
    reference_inputs = build_reference_inputs(processor, image, message)
    ids = model.generate(
        **reference_inputs, do_sample=False, max_new_tokens=length, min_new_tokens=1
    )
    reply = ids[0, reference_inputs["input_ids"].shape[1] :].tolist()
    return [token for token in reply if token != model.generation_config.eos_token_id]


@pytest.mark.parametrize("prompt", ["", "a red circle?", " Größe 猫\nof it "])
def test_greedy_tokens_match_transformers_generate(tiny_vlm, prompt):
    images, reference = make_block_images(12), load_reference_model(tiny_vlm)
    captioner = Captioner.load(f"hf:{tiny_vlm}", **ON_CPU)
    predictions = captioner.stream(images, prompt=prompt, beam=1, max_length=12)
    actual = [[token - RESERVED_COUNT for token in result.best.tokens] for result in predictions]
    assert actual == [generate_reference_tokens(*reference, image, prompt, 12) for image in images]
    assert (
        len({tuple(sequence) for sequence in actual}) > 6
        and len({len(sequence) for sequence in actual}) > 1
    )


def test_image_size_need_not_be_multiple_of_patch_size(tmp_path):
    """SmolVLM 2.2B has this geometry: 384 pixels are 27 patches of 14, merged 3 x 3."""
    directory = save_tiny_vlm(tmp_path, image_size=384, patch_size=14, scale_factor=3)
    images, reference = make_block_images(3, 384), load_reference_model(directory)
    predictions = Captioner.load(f"hf:{directory}", **ON_CPU).stream(
        images, prompt="", beam=1, max_length=8
    )
    actual = [[token - RESERVED_COUNT for token in result.best.tokens] for result in predictions]
    assert actual == [generate_reference_tokens(*reference, image, "", 8) for image in images]
    with pytest.raises(UsageError, match="Use 384 or a multiple of 42"):
        GridNetwork(EncoderChoice(encoder=f"hf:{directory}", image_size=224))
    assert GridNetwork(EncoderChoice(encoder=f"hf:{directory}", image_size=84)).recipe.grid == 2


def test_starter_base_answer_matches_transformers_generate():
    (image,), (model, processor) = (
        make_block_images(1, 512),
        load_reference_model(STARTER_BASE.removeprefix("hf:")),
    )
    expected = processor.decode(
        generate_reference_tokens(model, processor, image, "What is it?\nBe brief.", 8)
    )
    del model
    answerer = Answerer.load(STARTER_BASE, **ON_CPU)
    answer = answerer.ask(image, "What is it?", prompt="Be brief.", beam=1, max_length=8)
    assert answer.text == expected.strip()


def test_loss_and_gradients_match_unbatched_peft(tiny_vlm):
    base_model = load_model(f"hf:{tiny_vlm}", Environment(Workspace(), **ON_CPU))
    model, processor = load_reference_model(tiny_vlm)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=ALPHA, target_modules=r".*text_model.*_proj", init_lora_weights=False
    )
    model, decoder = peft.get_peft_model(model, config), PretrainedDecoder(base_model.base, 4)
    reference_layers = [
        layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)
    ]
    lora_layers = [layer for layer in decoder.modules() if isinstance(layer, LoRA)]
    pairs = []
    for actual, reference in zip(lora_layers, reference_layers, strict=True):
        pairs += [
            (actual.down, reference.lora_A.default.weight),
            (actual.up, reference.lora_B.default.weight),
        ]
    for actual, reference in pairs:
        actual.data = reference.data

    images, messages = make_block_images(2), ["a square?", ""]
    captions, total_loss, token_count = [["a red circle", "blue"], ["é green square"]], 0, 0
    for image, message, image_captions in zip(images, messages, captions, strict=True):
        for caption in image_captions:
            reference_inputs = build_reference_inputs(processor, image, message)
            reply = processor.tokenizer(f" {caption}<end_of_utterance>", return_tensors="pt")
            ids = torch.cat([reference_inputs["input_ids"], reply["input_ids"]], 1)
            labels = torch.cat(
                [torch.full_like(reference_inputs["input_ids"], -100), reply["input_ids"]], 1
            )
            loss = model(
                input_ids=ids, pixel_values=reference_inputs["pixel_values"], labels=labels
            ).loss
            total_loss += loss * reply["input_ids"].numel()
            token_count += reply["input_ids"].numel()

    inputs = Inputs(
        base_model.network(torch.from_numpy(np.stack(images))),
        prompt=pad_prompts([base_model.vocabulary.encode_prompt(text) for text in messages]),
    )
    padded = PaddedCaptions.from_tokens(
        [
            [base_model.vocabulary.encode(text) for text in image_captions]
            for image_captions in captions
        ]
    )
    loss, _ = CrossEntropy(decoder, Schedule(label_smoothing=0))(Batch(inputs, padded, 3), 0)
    torch.testing.assert_close(loss, total_loss / token_count)
    actual, reference = zip(*pairs, strict=True)
    gradients = (
        torch.autograd.grad(loss, actual),
        torch.autograd.grad(total_loss / token_count, reference),
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_user_text_is_not_encoded_as_special_tokens(tiny_vlm):
    vocabulary = Captioner.load(f"hf:{tiny_vlm}").predictor.vocabulary
    text = "an <image> tag<end_of_utterance> µ猫"
    assert vocabulary.decode(vocabulary.encode_prompt(text)) == text
    assert [word for word, _ in vocabulary.decode_word_spans(vocabulary.encode("a réd x"))] == [
        "a",
        "réd",
        "x",
    ]


def test_beam_search_stores_prefix_once_per_image():
    decoder, image_count, beam_size, calls = build_toy_decoder("lora"), 2, 3, []
    decoder.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    search(
        decoder,
        make_inputs(decoder, image_count),
        make_decoding_config(beam=beam_size, min_length=3),
        4,
    )
    tokens, (prefix, *_), state = calls[2]
    assert tokens.shape == (image_count, beam_size, 1)
    assert {len(keys) for keys, _ in prefix} == {image_count}
    # Each hypothesis caches only the two tokens that it has read.
    assert {(len(keys), keys.shape[2]) for keys, _ in state} == {(image_count * beam_size, 2)}


@pytest.mark.parametrize("objective", ["xe", "scst"])
def test_checkpointing_saves_memory_and_preserves_gradients(monkeypatch, objective):
    decoder = build_toy_decoder("lora")
    inputs, captions = (
        make_inputs(decoder, 2),
        PaddedCaptions.from_tokens([[[4, 5, 6], [5]], [[6, 4], [4]]]),
    )
    weights = [weight for weight in decoder.parameters() if weight.requires_grad]

    def compute_gradients_and_saved_size():
        saved_tensors = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved_tensors.append(t) or t, lambda t: t
        ):
            if objective == "xe":
                loss, _ = CrossEntropy(decoder, Schedule())(Batch(inputs, captions, 4), 0)
            else:
                loss = (
                    SelfCritical(decoder, None, [["a"]], 5)
                    .compute_log_probs(inputs, captions)
                    .sum()
                )
        return torch.autograd.grad(loss, weights), sum(tensor.numel() for tensor in saved_tensors)

    expected, baseline_size = compute_gradients_and_saved_size()
    monkeypatch.setattr("capcli.models.decoders.pretrained._MAX_STORED_ACTIVATIONS", 0)
    decoder.max_logit_rows = 3
    actual, checkpointed_size = compute_gradients_and_saved_size()
    torch.testing.assert_close(actual, expected)
    assert checkpointed_size < baseline_size / 3


def test_explicit_attention_matches_fused_kernel(tiny_vlm, monkeypatch):
    network = load_model(f"hf:{tiny_vlm}", Environment(Workspace(), **ON_CPU)).network
    pixels = torch.from_numpy(np.stack(make_block_images(2)))
    expected = network(pixels)
    monkeypatch.setattr(vision_language, "is_fused_attention_slow", lambda query: True)
    torch.testing.assert_close(network(pixels), expected)
