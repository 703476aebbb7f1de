"""Scores grouped by the values of a table column, for `--by`."""

from collections import defaultdict
from collections.abc import Sequence

from capcli.annotations.schema.roles import normalize_name
from capcli.dataset.records import Fields
from capcli.errors import CapcliError, format_truncated_list
from capcli.evaluation.bootstrap import Measurement
from capcli.evaluation.result import Breakdown, BreakdownPart

_MISSING_VALUE_LABEL = "(empty)"


def get_column_values(column: str, examples: Sequence[Fields]) -> list[str]:
    """Return each example's value in `column`, preferring an exact match of the name."""
    names = dict.fromkeys(name for fields in examples for name, _ in fields)
    matching_names = [
        name for name in names if name == column or normalize_name(name) == normalize_name(column)
    ]
    if not matching_names:
        raise CapcliError(
            f"--by requires a column with repeated values, and {column!r} is not one. "
            + (
                f"Available columns: {format_truncated_list(names, 20)}."
                if names
                else "The table has no such column. Add one, and preprocess its datasets again."
            )
        )
    name = column if column in matching_names else matching_names[0]
    return [dict(fields).get(name, _MISSING_VALUE_LABEL) for fields in examples]


def compute_breakdown(column: str, values: Sequence[str], measurement: Measurement) -> Breakdown:
    """Score the examples of each value separately, most frequent value first.

    CIDEr-D keeps the document frequencies of the whole split.
    """
    indices_by_value = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_value[value].append(index)
    sorted_values = sorted(
        indices_by_value, key=lambda value: (-len(indices_by_value[value]), value)
    )
    measurements = [measurement.select_examples(indices_by_value[value]) for value in sorted_values]
    parts = {
        value: BreakdownPart(
            len(indices_by_value[value]), subset.compute_scores(), subset.compute_intervals()
        )
        for value, subset in zip(sorted_values, measurements, strict=True)
    }
    return Breakdown(column, parts)
