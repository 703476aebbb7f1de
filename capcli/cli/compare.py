"""`capcli compare`"""

from typing import Annotated, Any, Literal

import typer

from capcli.cli.console import escape_unprintable, show_fields, show_json, show_table
from capcli.cli.options import add_options
from capcli.config.evaluation import CompareOptions
from capcli.errors import UsageError

Format = Literal["table", "markdown", "latex", "csv"]


@add_options(CompareOptions)
def compare(
    explicit_options: dict[str, Any],
    as_json: bool,
    output_format: Annotated[
        Format, typer.Option("--format", help="Output format of the table.")
    ] = "table",
) -> None:
    """Score runs on one split, with the mean and standard deviation over seeds.

    Example: capcli compare soft transformer --format latex --plot curves.pdf
    """
    from capcli.api.compare import compare
    from capcli.report import run_table

    if as_json and output_format != "table":
        raise UsageError(f"--format {output_format} cannot be combined with --json.")
    table = compare(**explicit_options)
    if as_json:
        show_json(table)
    elif output_format == "table":
        # Transposed to one column per group, so that it fits a terminal.
        header, *rows = zip(*run_table.format_cells(table), strict=True)
        show_table(
            header, [row for row in rows if any(row[1:])], f"{table.dataset} ({table.split})"
        )
        summary = {
            "Excluded, seen in training": table.seen_in_training,
            "Used for model selection": table.used_for_selection,
            "Unfinished runs": ", ".join(table.unfinished_runs),
            "Signature": table.signature,
        }
        show_fields({name: value for name, value in summary.items() if value})
    else:
        formatters = {
            "markdown": run_table.format_markdown,
            "latex": run_table.format_latex,
            "csv": run_table.format_csv,
        }
        for line in formatters[output_format](table).splitlines():
            print(escape_unprintable(line))
