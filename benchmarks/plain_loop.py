"""The baseline for encoding: fp32 timm in batches of 16. With no images, it only loads the model.

python benchmarks/plain_loop.py ENCODER [FILE_OF_PATHS]
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision import transforms

model = timm.create_model(sys.argv[1], pretrained=True).eval()
prepare = transforms.Compose(
    [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
    ]
)
paths = [line for file in sys.argv[2:] for line in Path(file).read_text().splitlines()]
with torch.no_grad():
    for start in range(0, len(paths), 16):
        images = [prepare(Image.open(path).convert("RGB")) for path in paths[start : start + 16]]
        model.forward_features(torch.stack(images))
