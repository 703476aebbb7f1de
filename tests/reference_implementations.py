"""Reference implementations of the training optimizations, and patches that enable them."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

from capcli.models.layers.packing import Packing
from capcli.text.vocabulary import PAD

_original_packing_init = Packing.__init__


def compute_additive_scores(keys, query, v):
    return (keys[:, None] + query[:, :, None]).tanh() @ v


def compute_smoothed_loss(logits, targets, smoothing):
    loss = partial(nn.functional.cross_entropy, logits.float(), targets, ignore_index=PAD)
    smoothed = loss(label_smoothing=smoothing, reduction="none")
    return torch.stack([smoothed, -loss(reduction="none")], 1)


def keep_padding(self, keep_mask, exact=False):
    _original_packing_init(self, torch.ones_like(keep_mask), exact=True)


def pack_exactly(self, keep_mask, exact=False):
    _original_packing_init(self, keep_mask, exact=True)


REFERENCE_PATCHES = {
    "apply_to_unique_tokens": {
        "capcli.models.layers.recurrent.apply_to_unique_tokens": (
            lambda layer, embeddings, _: layer(embeddings)
        )
    },
    "compute_additive_scores": {
        "capcli.models.decoders.soft.compute_additive_scores": compute_additive_scores
    },
    "compute_smoothed_loss": {
        "capcli.training.objectives.cross_entropy.compute_smoothed_loss": compute_smoothed_loss
    },
    "apply_dropout": {"capcli.models.decoders.base.apply_dropout": nn.functional.dropout},
    "Packing": {"capcli.models.layers.packing.Packing.__init__": keep_padding},
    "Packing's rounding": {"capcli.models.layers.packing.Packing.__init__": pack_exactly},
}


@contextmanager
def disable_optimization(optimization):
    with ExitStack() as patches:
        for target, reference in REFERENCE_PATCHES[optimization].items():
            patches.enter_context(patch(target, reference))
        yield
