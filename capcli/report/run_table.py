"""Formatting of a run comparison as a terminal, Markdown, LaTeX or CSV table."""

import re
from typing import Any

from capcli.evaluation.result import RunGroup, RunTable
from capcli.outputs import results_file

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX_ESCAPES |= {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "*": "{*}"}

TEXT_COLUMN_COUNT = 2  # the remaining columns are numeric


def format_cells(table: RunTable) -> list[list[str]]:
    """Return the header row, followed by one row per run group."""
    first_group = table.groups[0]
    metrics = [name for name in first_group.scores if not re.match("BLEU-[123]", name)]
    rows = [
        ["Run", "Settings", "Seeds", "Parameters", "Training", *metrics, f"{metrics[-1]} gain", "p"]
    ]
    for group in table.groups:
        delta, seconds = group.differences.get(metrics[-1]), group.train_seconds
        rows.append(
            [
                group.name if group.is_finished else f"{group.name} (unfinished)",
                _format_settings(group, first_group),
                str(len(group.runs)),
                f"{group.parameters / 1e6:.2f}M",
                f"{seconds:.0f} s" if seconds < 600 else f"{seconds / 60:.0f} min",
                *(_format_score(group, name) for name in metrics),
                "{:+.1f} ({:+.1f} to {:+.1f})".format(delta.difference, *delta.interval)
                if delta
                else "",
                f"{delta.p_value:.3f}" if delta else "",
            ]
        )
    return rows if len(table.groups) > 1 else [row[:-2] for row in rows]


def format_markdown(table: RunTable) -> str:
    header, *rows = (
        [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in row]
        for row in format_cells(table)
    )
    separator = ["---" if i < TEXT_COLUMN_COUNT else "---:" for i in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def format_latex(table: RunTable) -> str:
    """Format the table as a LaTeX `tabular`, which requires the booktabs package."""
    cells, escapes = format_cells(table), str.maketrans(_LATEX_ESCAPES)
    header, *rows = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in cells)
    columns = ("l" * TEXT_COLUMN_COUNT).ljust(len(cells[0]), "r")
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def format_csv(table: RunTable) -> str:
    """Format the table as CSV, with scores, deviations and p-values in separate columns."""
    rows = []
    for group in table.groups:
        row: dict[str, Any] = {"run": group.name, "seeds": len(group.runs), **group.settings}
        row |= {"parameters": group.parameters, "train_seconds": round(group.train_seconds, 1)}
        for name, score in group.scores.items():
            delta = group.differences.get(name)
            test_result = (delta.difference, delta.p_value) if delta else (None, None)
            values = score, group.deviations.get(name), *test_result
            for suffix, value in zip(("", " sd", " gain", " p"), values, strict=True):
                row[name + suffix] = None if value is None else round(value, 3)
        rows.append(row | {"finished": group.is_finished})
    return results_file.format_csv(list(rows[0]), [list(row.values()) for row in rows])


def _format_settings(group: RunGroup, first_group: RunGroup) -> str:
    """List all varying settings for the first group, and differences from it for the others."""
    settings = {
        name: value
        for name, value in group.settings.items()
        if group is first_group or value != first_group.settings[name]
    }
    return ", ".join(
        f"{name.replace('_', '-')} {value}" for name, value in settings.items() if value is not None
    )


def _format_score(group: RunGroup, name: str) -> str:
    score, deviation = group.scores[name], group.deviations.get(name)
    if score is None:
        return "undefined"
    return f"{score:.1f}" if deviation is None else f"{score:.1f} ± {deviation:.1f}"
