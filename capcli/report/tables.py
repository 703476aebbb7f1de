"""Formatting of an evaluation as text tables, for both the terminal and the HTML report."""

from capcli.evaluation.bootstrap import Scores
from capcli.evaluation.result import Comparison, Evaluation


def format_score_tables(evaluation: Evaluation) -> list[tuple[list[str], list[list[str]]]]:
    """Return each table as (header, rows)."""
    columns = {"Score (x 100)": _format_scores(evaluation.scores)}
    if evaluation.intervals:
        columns["95% interval"] = {
            name: f"{low:.1f} to {high:.1f}" for name, (low, high) in evaluation.intervals.items()
        }
    # A single comparison extends the main table. Several would be too wide, so each gets its own.
    comparison_columns = list(map(_format_comparison_columns, evaluation.comparisons))
    names, tables = list(evaluation.scores), []
    for table_columns in (
        [columns | comparison_columns[0]]
        if len(comparison_columns) == 1
        else [columns, *comparison_columns]
    ):
        rows = [
            [name, *(cells.get(name, "") for cells in table_columns.values())] for name in names
        ]
        tables.append((["Metric", *table_columns], rows))
    blind = {"blind": evaluation.blind.scores} if evaluation.blind else {}
    permuted = {"permuted": evaluation.permutation.scores} if evaluation.permutation else {}
    if baselines := blind | permuted | evaluation.baselines:
        rows = [[label, *_format_scores(scores).values()] for label, scores in baselines.items()]
        tables.append((["Baseline", *names], rows))
    if subsets := evaluation.subsets:
        rows = [
            [name, f"{subset.questions:,}", f"{subset.accuracy:.1f}", f"{subset.baseline:.1f}"]
            for name, subset in subsets.items()
        ]
        tables.append((["Question type", "Questions", "accuracy", "most frequent answer"], rows))
    if breakdown := evaluation.by:
        shown_names = [name for name in names if not name.startswith(("BLEU-2", "BLEU-3"))]
        last_metric, rows = shown_names[-1], []
        for value, part in breakdown.parts.items():
            interval = (
                "{:.1f} to {:.1f}".format(*part.intervals[last_metric]) if part.intervals else ""
            )
            scores = _format_scores(part.scores)
            rows.append(
                [value, f"{part.count:,}", *(scores[name] for name in shown_names), interval]
            )
        tables.append(
            ([breakdown.column, "Count", *shown_names, f"{last_metric} 95% interval"], rows)
        )
    return tables


def format_summary(evaluation: Evaluation) -> dict[str, str]:
    diversity = evaluation.diversity
    values = {
        "Images": (evaluation.images, ","),
        "Questions": (evaluation.questions, ","),
        "Groups resampled": (
            evaluation.groups if evaluation.groups != evaluation.images else None,
            ",",
        ),
        "Excluded, seen in training": (evaluation.seen_in_training or None, ","),
        "Used for model selection": (evaluation.used_for_selection or None, ","),
        "Unfinished runs": (", ".join(evaluation.unfinished_runs) or None, ""),
        "Kept despite split overlap": (evaluation.kept_though_seen or None, ","),
        "Perplexity": (evaluation.perplexity, ".1f"),
        "Distinct captions": (diversity.get("distinct_share"), ".0%"),
        "Copied from training": (diversity.get("copied_share"), ".0%"),
        "Distinct words": (diversity.get("words_used"), ","),
    }
    summary = {
        name: format(value, format_spec)
        for name, (value, format_spec) in values.items()
        if value is not None
    }
    if diversity:
        mean_length, reference_length = diversity["mean_length"], diversity["reference_length"]
        summary["Mean length"] = f"{mean_length:.1f}, and {reference_length:.1f} in the references"
    if blind := evaluation.blind:
        summary["Blind text"] = blind.text if len(blind.text) <= 70 else f"{blind.text[:67]}..."
        summary["Beats blind baseline"] = (
            "yes, by the paired and permutation tests" if blind.beaten else "not shown"
        )
    return summary | {"Uses the image": _describe_permutation_test(evaluation)}


def _describe_permutation_test(evaluation: Evaluation) -> str:
    test = evaluation.permutation
    if test is None:
        reason = "only one group" if evaluation.groups < 2 else "no question occurs in two groups"
        return f"not tested: {reason}"
    scope = f" on {test.example_count:,} of the questions" if evaluation.questions else ""
    verdict = "yes," if test.uses_image else "not shown"
    return f"{verdict} by the permutation test{scope} (p = {test.p_value:.3f})"


def _format_comparison_columns(other: Comparison) -> dict[str, dict[str, str]]:
    differences = other.differences.items()
    return {
        f"Against {other.name}": _format_scores(other.scores),
        "Difference": {
            name: f"{delta.difference:+.1f} ({delta.interval[0]:+.1f} to {delta.interval[1]:+.1f})"
            for name, delta in differences
        },
        "p": {name: f"{delta.p_value:.3f}" for name, delta in differences},
    }


def _format_scores(scores: Scores) -> dict[str, str]:
    return {
        name: "undefined" if value is None else f"{value:.1f}" for name, value in scores.items()
    }
