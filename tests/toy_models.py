"""Untrained decoders with a three-word vocabulary, and inputs with four locations."""

import torch
from tokenizers import Tokenizer, models

from capcli.config.decoding import DecodingConfig
from capcli.config.inference import DecodingOptions
from capcli.config.model import DECODERS, ModelConfig
from capcli.models.decoders import get_decoder_class
from capcli.models.decoders.ensemble import Ensemble
from capcli.models.decoders.pretrained import PretrainedDecoder
from capcli.models.inputs import Inputs, PaddedCaptions
from capcli.models.language_model import LanguageModel
from capcli.text.chat import ChatTemplate

VARIANTS = {name: {"decoder": name} for name in DECODERS} | {
    "transformer-3": {"decoder": "transformer", "layers": 3},
    "soft-gru-2": {"cell": "gru", "layers": 2},
    "seq2seq-lstm-4": {"decoder": "seq2seq", "layers": 4},
    "show-and-tell-rnn-2": {"decoder": "show-and-tell", "cell": "rnn", "layers": 2},
    "lora": {},
    "ensemble": {},
}


def build_toy_language_model():
    """Build a tiny Llama model whose token 3 is the end token."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=4, initializer_range=0.4, **sizes, **heads)
    llama = LlamaForCausalLM(config).requires_grad_(False)
    template = ChatTemplate([0, 1], [2], [3, 1], end_tokens=[3], reply_prefix="")
    return LanguageModel(llama.model, llama.lm_head, template, Tokenizer(models.BPE()))


def build_toy_decoder(variant, weight_scale=2, pooled=False, **settings):
    if variant == "ensemble":
        members = [
            build_toy_decoder("show-and-tell", pooled=pooled, **settings),
            build_toy_decoder("transformer", pooled=pooled, width=24, **settings),
            build_toy_decoder("soft", pooled=pooled, **settings),
        ]
        return Ensemble(members).eval()
    torch.manual_seed(0)
    if variant == "lora":
        decoder = PretrainedDecoder(build_toy_language_model(), rank=2).eval()
        for weight in decoder.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.1)
        return decoder
    config = ModelConfig(**{"width": 16, "dropout": 0} | VARIANTS[variant] | settings)
    decoder = get_decoder_class(config.decoder)(config, 8, 7, pooled).eval()
    for weight in decoder.parameters():
        weight.data *= weight_scale  # larger weights make the output depend on the image
    return decoder


def make_inputs(decoder, image_count, selection=slice(None)):
    grids = torch.randn(image_count, 4, 8, generator=torch.Generator().manual_seed(1))
    return wrap_inputs(decoder, Inputs(grids[selection].half()))


def wrap_inputs(decoder, inputs):
    """Repeat `inputs` per member if `decoder` is an ensemble."""
    return [inputs] * len(decoder.members) if isinstance(decoder, Ensemble) else inputs


def move_inputs(inputs, device):
    if isinstance(inputs, list):
        return [move_inputs(member_inputs, device) for member_inputs in inputs]
    return inputs.map(lambda tensor: tensor.to(device))


def make_decoding_config(**options):
    return DecodingConfig.from_options(DecodingOptions.from_keywords(**options))


@torch.no_grad()
def rescore_captions(decoder, inputs, captions):
    """Return the log-probability of each caption of one image, by teacher forcing."""
    padded = PaddedCaptions.from_tokens([captions], torch.device("cpu"))
    log_probs = decoder.compute_logits(
        decoder.run_teacher_forcing(inputs, padded.tokens).outputs
    ).log_softmax(-1)
    return (
        (log_probs.gather(-1, padded.targets[..., None])[..., 0] * padded.mask).sum(-1)[0].tolist()
    )
