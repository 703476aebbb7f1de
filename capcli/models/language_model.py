"""The frozen language model of a pretrained vision-language model, and its vocabulary."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from PIL import Image
from torch import nn

from capcli.config.options import to_list
from capcli.errors import CapcliError
from capcli.features.encoders.backbone import hash_unordered_tensors
from capcli.features.encoders.hub import Repository, translate_load_errors
from capcli.features.encoders.vision_language import load_vision_language_model
from capcli.features.provider import Environment
from capcli.runtime.allocator import set_mmap_threshold
from capcli.text.chat import ChatTemplate, ChatVocabulary

# Private-use characters, which occur in no chat template.
_PROMPT_PLACEHOLDER, _REPLY_PLACEHOLDER = "\ue000", "\ue001"


class LanguageModel(nn.Module):
    """Wraps transformers' Llama modules. All adapters for the same weights share one instance."""

    def __init__(
        self, text_model: Any, head: nn.Linear, template: ChatTemplate, tokenizer: Any
    ) -> None:
        super().__init__()
        self.text_model, self.head, self.template = text_model, head, template
        self.vocabulary = ChatVocabulary(tokenizer, template.reply_prefix, head.out_features)
        self.weights_hash = hash_unordered_tensors(self.parameters())

    @classmethod
    def load(cls, repository: Repository, environment: Environment) -> LanguageModel:
        """Load the language model, or reuse a loaded one with the same weights and runtime."""
        from transformers import Idefics3Processor

        set_mmap_threshold(2**24)  # larger than any tensor of the encoder
        vlm = load_vision_language_model(repository, environment.reporter)
        runtime = environment.runtime
        if (model_type := vlm.config.text_config.model_type) != "llama":
            raise CapcliError(
                f"The language model of {repository.name} has type {model_type}; "
                "capcli supports only Llama."
            )
        with translate_load_errors(repository.name):
            # SmolVLM's processor differs only in video support, which requires another package.
            processor = Idefics3Processor.from_pretrained(
                repository.directory, trust_remote_code=False
            )
            template = _extract_chat_template(processor, vlm)
        tokenizer = processor.tokenizer.backend_tokenizer
        model = cls(vlm.model.text_model, vlm.lm_head, template, tokenizer)
        model = _LOADED_MODELS.setdefault(
            (repository.directory, model.weights_hash, runtime), model
        )
        # Cast once: autocast would cast the frozen weights again for every matrix product.
        dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        return model


_LOADED_MODELS: WeakValueDictionary[object, LanguageModel] = WeakValueDictionary()


def _extract_chat_template(processor: Any, vlm: Any) -> ChatTemplate:
    """Render one exchange with `processor`, and split it at the image, prompt and reply."""
    user_message = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": _PROMPT_PLACEHOLDER}],
    }
    assistant_message = {
        "role": "assistant",
        "content": [{"type": "text", "text": _REPLY_PLACEHOLDER}],
    }
    generation_prompt = processor.apply_chat_template([user_message], add_generation_prompt=True)
    exchange = processor.apply_chat_template([user_message, assistant_message])
    before_prompt, after_prompt = generation_prompt.split(_PROMPT_PLACEHOLDER)
    blank_image = Image.new("RGB", (8, 8))
    image_options = {"do_image_splitting": False, "do_resize": False}
    (ids,) = processor(text=before_prompt, images=[blank_image], **image_options)["input_ids"]
    image_positions = [i for i, token in enumerate(ids) if token == vlm.config.image_token_id]
    eos_ids = vlm.generation_config.eos_token_id
    return ChatTemplate(
        before_image=ids[: image_positions[0]],
        after_image=ids[image_positions[-1] + 1 :],
        after_prompt=processor.tokenizer.encode(after_prompt, add_special_tokens=False),
        end_tokens=[eos_ids] if isinstance(eos_ids, int) else to_list(eos_ids),
        reply_prefix=exchange[len(generation_prompt) : exchange.index(_REPLY_PLACEHOLDER)],
    )
