"""pycocoevalcap, the reference implementation for tokenization and scores."""

import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="coco-caption needs Java")


def tokenize_with_coco(texts_by_image):
    # A carriage return would shift every later caption onto the wrong image.
    cleaned = {
        i: [{"caption": " ".join(text.split())} for text in texts]
        for i, texts in enumerate(texts_by_image)
    }
    return list(PTBTokenizer().tokenize(cleaned).values())


def compute_coco_scores(candidates, references):
    """Return (corpus score, per-image scores) by metric name, for space-separated tokens."""
    inputs = dict(enumerate(references)), {i: [text] for i, text in enumerate(candidates)}
    corpus_scores, image_scores = Bleu(4).compute_score(*inputs, verbose=0)
    scores = {f"BLEU-{n + 1}": (corpus_scores[n], image_scores[n]) for n in range(4)}
    return scores | {
        "ROUGE-L": Rouge().compute_score(*inputs),
        "CIDEr-D": Cider().compute_score(*inputs),
    }
