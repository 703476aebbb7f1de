"""The self-contained HTML report: scores, training curves and a gallery of examples."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from capcli.errors import CapcliError
from capcli.evaluation.result import Evaluation, Example
from capcli.media.attention import Attention
from capcli.media.slide_formats import is_slide
from capcli.outputs.overwrite_guard import Outputs
from capcli.progress import Reporter
from capcli.report.overlay import build_overlay, encode_base64, hash_script, read_overlay_script
from capcli.report.tables import format_score_tables, format_summary
from capcli.workspace.run import EpochRecord

MAX_GALLERY_SIZE = 500
_THUMBNAIL_SIZE = 280


def write_report(
    outputs: Outputs,
    path: Path,
    title: str,
    evaluation: Evaluation,
    example_scores: Mapping[str, np.ndarray],  # per-example scores, by metric name
    examples: Sequence[Example],
    reporter: Reporter,
    history: Sequence[EpochRecord] = (),
    compute_attention: Callable[[list[int]], list[Attention]] | None = None,
) -> None:
    defined_metrics = [
        name for name, values in example_scores.items() if not np.isnan(values).any()
    ]
    metric = (defined_metrics or list(example_scores))[-1]
    values = np.nan_to_num(example_scores[metric])
    gallery_indices = _select_gallery_indices(
        np.argsort(values, kind="stable"), _compute_gallery_size(examples)
    )
    attentions = (
        compute_attention(gallery_indices) if compute_attention else [None] * len(gallery_indices)
    )
    with ThreadPoolExecutor() as pool:
        rendered_cards = pool.map(_build_card, (examples[i] for i in gallery_indices), attentions)
        cards = [
            card | {"score": values[i]}
            for i, card in zip(gallery_indices, rendered_cards, strict=True)
        ]
    if errors := [card["error"] for card in cards if "error" in card]:
        reporter.note(f"{len(errors):,} thumbnails are omitted from the report. {errors[0]}")
    curves = None
    if history:
        from capcli.report.curves import plot_training_curves

        curves = encode_base64(plot_training_curves(history))
    script = read_overlay_script() + files("capcli.report").joinpath(
        "templates/report.js"
    ).read_text("utf-8")
    environment = Environment(loader=PackageLoader("capcli.report"), autoescape=True)
    page = environment.get_template("report.html").render(
        title=title,
        tables=format_score_tables(evaluation),
        facts=format_summary(evaluation),
        signature=evaluation.signature,
        curves=curves,
        metric=metric,
        cards=cards,
        total=len(examples),
        script=script,
        script_hash=hash_script(script),
    )
    outputs.write(path, page.encode(errors="replace"))


def _select_gallery_indices(ascending_indices: np.ndarray, size: int) -> list[int]:
    """Select `size` indices: a fifth from each end, and the rest evenly spaced between them."""
    if len(ascending_indices) <= size:
        return ascending_indices.tolist()
    tail_size = size // 5
    middle = np.linspace(
        tail_size, len(ascending_indices) - tail_size - 1, size - 2 * tail_size
    ).astype(int)
    return np.concatenate(
        [ascending_indices[:tail_size], ascending_indices[middle], ascending_indices[-tail_size:]]
    ).tolist()


def _compute_gallery_size(examples: Sequence[Example]) -> int:
    """Use fewer examples for cases and slides, which cost more page size and rendering time."""
    mean_view_count = sum(len(example.views) for example in examples) / len(examples)
    if any(is_slide(view.path) for example in examples[:20] for view in example.views):
        return MAX_GALLERY_SIZE // 5
    return max(
        MAX_GALLERY_SIZE // 25,
        min(MAX_GALLERY_SIZE, round(3 * MAX_GALLERY_SIZE / max(mean_view_count, 1))),
    )


def _build_card(example: Example, attention: Attention | None) -> dict[str, Any]:
    card = {"example": example}
    try:
        if example.views:
            return card | build_overlay(example.views, example.caption, attention, _THUMBNAIL_SIZE)
    except CapcliError as error:  # scores need only the features, so the images may have changed
        return card | {"error": str(error)}
    return card
