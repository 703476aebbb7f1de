"""The baselines for pretrained models: transformers and peft, used as their documentation does.

python benchmarks/plain_vlm.py card|batched MODEL PRECISION PROMPT MAX_TOKENS PHOTO...
python benchmarks/plain_vlm.py adapt MODEL PRECISION EXAMPLES.json
"""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

BATCH_SIZE = 4


def format_chat(prompt: str, reply: str | None = None) -> str:
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    if reply is not None:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    return processor.apply_chat_template(turns, add_generation_prompt=reply is None)


def encode_inputs(texts: list[str], paths: list[str], tiles: bool = False):
    images = [[Image.open(path).convert("RGB")] for path in paths]
    inputs = processor(
        text=texts, images=images, do_image_splitting=tiles, padding=True, return_tensors="pt"
    )
    return inputs.to(model.dtype)


def caption_photos(prompt: str, max_tokens: str, *photos: str) -> int:
    """The model card takes one photo at a time, and cuts it into tiles."""
    size = 1 if work == "card" else 4 * BATCH_SIZE
    for start in range(0, len(photos), size):
        batch = list(photos[start : start + size])
        inputs = encode_inputs([format_chat(prompt)] * len(batch), batch, tiles=work == "card")
        ids = model.generate(**inputs, max_new_tokens=int(max_tokens))
        processor.batch_decode(ids, skip_special_tokens=True)
    return len(photos)


def train_adapters(file: str) -> int:
    """One pass over pairs of an image and a caption."""
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*_proj")
    adapted = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([w for w in adapted.parameters() if w.requires_grad], lr=8e-4)
    examples = json.loads(Path(file).read_text())
    prompt_length = encode_inputs([format_chat("")], [examples[0][0]])["input_ids"].shape[1]
    for start in range(0, len(examples), BATCH_SIZE):
        paths, captions = zip(*examples[start : start + BATCH_SIZE], strict=True)
        inputs = encode_inputs([format_chat("", text) for text in captions], list(paths))
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        labels[:, :prompt_length] = -100
        adapted(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(examples)


work, name, precision, *arguments = sys.argv[1:] or sys.exit(__doc__)
processor = AutoProcessor.from_pretrained(name)
dtype = torch.bfloat16 if precision == "bf16" else torch.float32
model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
start_time = time.perf_counter()
count = (train_adapters if work == "adapt" else caption_photos)(*arguments)
print(json.dumps({"count": count, "seconds": time.perf_counter() - start_time}))
