"""Times a model of ruotianluo/ImageCaptioning.pytorch on a capcli dataset's features.

    python benchmarks/peer.py CHECKOUT WORKSPACE DATASET DECODER WIDTH DEVICE

The peer keeps its own defaults, such as captions cut to 16 words. Its batches are on the device
before the clock starts, so its data loader costs it nothing.
"""

import json
import sys
import time
from argparse import Namespace

import numpy as np
import torch

from capcli.dataset.dataset_file import Dataset
from capcli.features.store.features import FeatureSet
from capcli.workspace.layout import Workspace

BATCH, WORDS = 32, 16


def build_options(decoder: str, width: int, data: Dataset) -> Namespace:
    shared = Namespace(
        vocab={str(i): word for i, word in enumerate(data.vocabulary.tokens, 1)},
        vocab_size=len(data.vocabulary.tokens),
        seq_length=WORDS,
        max_length=20,
        input_encoding_size=width,
        rnn_size=width,
        att_hid_size=width,
        num_layers=1,
        drop_prob_lm=0.5,
        fc_feat_size=data.header.recipes[0].width,
        att_feat_size=data.header.recipes[0].width,
    )
    if decoder == "soft":
        return Namespace(**vars(shared), caption_model="att2in2")
    # capcli's transformer has no layers over the grid, so the peer's gets none.
    sizes = {"N_enc": 0, "N_dec": 2, "d_ff": 2 * width, "num_att_heads": width // 64}
    return Namespace(**vars(shared), **sizes, caption_model="transformer")


def build_batches(data: Dataset, features: FeatureSet, count: int, device: str) -> list[tuple]:
    batches = []
    for start in range(0, count * BATCH, BATCH):
        records = data.get_split("train")[start : start + BATCH]
        grids = torch.from_numpy(
            np.stack([features.read(record.key).rows for record in records])
        ).float()
        labels = torch.zeros(BATCH, 5, WORDS + 2, dtype=torch.long)
        masks = torch.zeros(labels.shape)
        for i, record in enumerate(records):
            for k, text in enumerate(record.captions[:5]):
                ids = [max(1, token - 3) for token in data.vocabulary.encode(text)[:WORDS]]
                labels[i, k, 1 : len(ids) + 1], masks[i, k, : len(ids) + 2] = torch.tensor(ids), 1
        batches.append(tuple(part.to(device) for part in (grids.mean(1), grids, labels, masks)))
    return batches


def measure_throughput(work, items: list[tuple]) -> float:
    work(*items[0])  # warm-up
    start_time = time.perf_counter()
    for item in items[1:]:
        work(*item)
    return BATCH * (len(items) - 1) / (time.perf_counter() - start_time)


def main(checkout: str, workspace: str, name: str, decoder: str, width: str, device: str) -> None:
    sys.path.insert(0, checkout)
    from captioning import models
    from captioning.modules.losses import LanguageModelCriterion

    workspace_layout = Workspace(workspace)
    data = Dataset.load(workspace_layout.get_dataset_path(name))
    features = FeatureSet(workspace_layout.store, data.header.recipes[0])
    items = build_batches(data, features, 11 if device == "cpu" else 50, device)
    model = models.setup(build_options(decoder, int(width), data)).to(device)
    optimizer, criterion = torch.optim.Adam(model.parameters(), 4e-4), LanguageModelCriterion()

    def train_step(means, grids, labels, masks) -> float:
        optimizer.zero_grad()
        log_probs = model(means, grids, labels[..., :-1], None)
        loss = criterion(log_probs, labels[..., 1:], masks[..., 1:])
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def caption_batch(means, grids, *_) -> list:
        return model.eval()(means, grids, None, opt={"beam_size": 3, "sample_n": 1}, mode="sample")[
            0
        ].tolist()

    speeds = {"train": 5 * measure_throughput(train_step, items)}
    print(json.dumps(speeds | {"beam": measure_throughput(caption_batch, items[:5])}))


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
