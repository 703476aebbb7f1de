"""Captions photos with a file from `capcli export`. It needs onnxruntime and Pillow alone.

python examples/caption_onnx.py MODEL.onnx PHOTO ...
"""

import json
import sys

import numpy as np  # comes with onnxruntime
import onnxruntime
from PIL import Image, ImageOps

model, *photos = sys.argv[1:] or sys.exit(__doc__)
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
preparation, vocabulary = json.loads(metadata["image"]), json.loads(metadata["vocabulary"])
size, resampling = preparation["size"], Image.Resampling[preparation["interpolation"].upper()]

for photo in photos:
    with Image.open(photo) as image:
        image.draft(None, (2 * size, 2 * size))  # as capcli decodes a large JPEG
        pixels = ImageOps.exif_transpose(image).convert("RGB").resize((size, size), resampling)
    (tokens,) = session.run(None, {"pixels": np.asarray(pixels)[None]})
    # A spelling holds one byte a character, since a subword may be part of a letter.
    spelled = "".join(vocabulary[token] for token in tokens).encode("latin-1")
    print(" ".join(spelled.decode(errors="ignore").split()))
