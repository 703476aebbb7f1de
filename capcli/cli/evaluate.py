"""`capcli evaluate`"""

from typing import Any

from capcli.cli.console import show_fields, show_json, show_table
from capcli.cli.options import add_options
from capcli.config.evaluation import EvaluateOptions, ScoreOptions
from capcli.errors import UsageError, format_flag


@add_options(EvaluateOptions, ScoreOptions)
def evaluate(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Score a model on a dataset, or any system's captions against references.

    Example: capcli evaluate flickr8k --output results.json --report report.html
    """
    from capcli.report.tables import format_score_tables, format_summary

    if "predictions" in explicit_options:
        from capcli.api.score import score

        explicit_options.pop("workspace", None)  # accepted by every command, but unused here
        for name in [name for name in explicit_options if name not in ScoreOptions.model_fields]:
            if (value := explicit_options.pop(name)) != "auto":
                argument = value if name == "dataset" else format_flag(name)
                raise UsageError(f"--predictions cannot be combined with {argument}.")
        result = score(**explicit_options)
    elif score_only_options := explicit_options.keys() - EvaluateOptions.model_fields.keys():
        raise UsageError(f"{format_flag(min(score_only_options))} needs --predictions.")
    else:
        from capcli.api.evaluate import evaluate

        result = evaluate(**explicit_options)
    if as_json:
        show_json(result)
    elif result.scores:
        for header, rows in format_score_tables(result):
            show_table(header, rows)
        show_fields(format_summary(result) | {"Signature": result.signature})
