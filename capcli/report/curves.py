"""Plots of training histories."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capcli.workspace.run import EpochRecord


def plot_training_curves(history: Sequence[EpochRecord]) -> bytes:
    """Plot the loss, validation scores and gradient norm per epoch, and return PNG bytes."""
    objectives = {
        f"Training {key} ({unit})": {key: [getattr(entry, key) for entry in history]}
        for key, unit in (("loss", "nats per token"), ("reward", "CIDEr-D"))
        if any(getattr(entry, key) is not None for entry in history)
    }
    panels: dict[str, dict[str, list]] = {
        **objectives,
        "Validation scores (greedy)": {
            name: [entry.validation[name] for entry in history]
            for name in ("CIDEr-D", "ROUGE-L", "BLEU-4", "accuracy")
            if name in history[0].validation
        },
        "Gradient norm before clipping": {
            "mean": [entry.gradient_norm for entry in history],
            "max": [entry.largest_gradient_norm for entry in history],
        },
    }
    figure = Figure(figsize=(3.7 * len(panels), 3.2), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, values in lines.items():
            axes.plot([entry.epoch for entry in history], values, "o-", markersize=3, label=label)
        _format_axes(axes, title)
        if title not in objectives:
            axes.legend(frameon=False)
    return _serialize_figure(figure, "png", dpi=110)


def plot_run_comparison(
    groups: Mapping[str, Sequence[Sequence[EpochRecord]]], metric: str, file_format: str
) -> bytes:
    """Plot one line per seed, colored by run group. Self-critical epochs have no loss to plot."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)
    lines = []
    for group_index, histories in enumerate(groups.values()):
        style: dict[str, Any] = {
            "color": f"C{group_index}",
            "marker": "os^Dv"[group_index % 5],
            "markersize": 3,
            "linewidth": 1,
        }
        for history in histories:
            epochs = [entry.epoch for entry in history]
            loss_axes.plot(epochs, [entry.loss for entry in history], **style)
            (line,) = score_axes.plot(
                epochs, [entry.validation.get(metric) for entry in history], **style
            )
        lines.append(line)
    _format_axes(loss_axes, "Training loss (nats per token)")
    _format_axes(score_axes, f"Validation {metric} (greedy)")
    legend = figure.legend(lines, list(groups), loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _serialize_figure(figure, file_format, dpi=200)


def _format_axes(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _serialize_figure(figure: Figure, file_format: str, dpi: int) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers reject Type 3 fonts
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()
