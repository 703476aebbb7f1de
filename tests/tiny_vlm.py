"""A random Idefics3 model with a tokenizer and a chat template, small enough to train in a test."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

IMAGE_SIZE = 64  # pixels, which give 4 x 4 image tokens
SPECIAL_TOKENS = ["<pad>", "<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}{% if part.type == 'image' %}<image>"
    "{% elif message.role == 'user' %}{{ part.text }}{% else %} {{ part.text }}{% endif %}"
    "{% endfor %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_vlm(directory, seed=0, image_size=IMAGE_SIZE, patch_size=8, scale_factor=2):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[*SPECIAL_TOKENS, "<global-img>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" a red green blue orange circle square user assistant"], trainer)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=bpe, pad_token="<pad>", eos_token="<end_of_utterance>"
    )
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": image_size}, max_image_size={"longest_edge": image_size}
    )
    processor = transformers.Idefics3Processor(
        image_processor,
        tokenizer,
        image_seq_len=(image_size // patch_size // scale_factor) ** 2,
        chat_template=CHAT_TEMPLATE,
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.Idefics3Config(
        vision_config=sizes
        | {"num_hidden_layers": 1, "image_size": image_size, "patch_size": patch_size},
        text_config=sizes
        | {
            "model_type": "llama",
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "vocab_size": len(tokenizer),
            "pad_token_id": 0,
        },
        scale_factor=scale_factor,
        image_token_id=SPECIAL_TOKENS.index("<image>"),
        pad_token_id=0,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = transformers.Idefics3ForConditionalGeneration(config)
        for weight in model.parameters():
            if weight.ndim > 1:  # large weights make each word depend on the image and the prompt
                weight.data.normal_(std=1.5 * weight[0].numel() ** -0.5)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.lm_head.weight.data[tokenizer.eos_token_id] *= 2  # so that some replies end early
    for part in (model, processor):
        part.save_pretrained(directory)
    return directory


def build_reference_inputs(processor, pixels, message):
    """Return transformers' model inputs for an image that already has the model's size."""
    content = [{"type": "image"}, {"type": "text", "text": message}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image_options = {"do_image_splitting": False, "do_resize": False}
    return processor(text=chat, images=[pixels], return_tensors="pt", **image_options)
