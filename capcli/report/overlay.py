"""The data with which overlay.js renders each word's attention over an image."""

import base64
import hashlib
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from capcli.media.attention import Attention
from capcli.report.montage import ViewSource, build_montage


def read_overlay_script() -> str:
    return files("capcli.report").joinpath("templates/overlay.js").read_text("utf-8")


def hash_script(script: str) -> str:
    """Return the base64 SHA-256 hash by which a Content-Security-Policy allows `script`."""
    return encode_base64(hashlib.sha256(script.encode()).digest())


def build_overlay(
    views: Sequence[ViewSource], text: str, attention: Attention | None, size: int
) -> dict[str, Any]:
    """Return a JPEG of the views and, with `attention`, the words and canvas `data-` values."""
    image, layout = build_montage(views, attention.layouts if attention else [], size)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    if attention is None:
        return {"picture": encode_base64(buffer.getvalue())}
    canvas = {
        "cells": encode_base64(layout.cells.astype("<i2").tobytes()),
        "columns": layout.cells.shape[1],
        "kind": "heat" if layout.is_bag else "hard" if attention.hard else "soft",
    }
    return {
        "picture": encode_base64(buffer.getvalue()),
        "canvas": canvas,
        "words": _encode_word_weights(text, attention),
    }


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode_word_weights(text: str, attention: Attention) -> list[tuple[str, str, str]]:
    """Return (leading space, word, base64 weights) per word, with weights scaled to 0-255."""
    words = []
    for word, weights in zip(attention.words, attention.weights, strict=True):
        separator = " " if text.startswith(" ") else ""
        text = text.lstrip()[len(word) :]
        scaled = (255 * weights / weights.max()).astype(np.uint8)
        words.append((separator, word, encode_base64(scaled.tobytes())))
    return words
