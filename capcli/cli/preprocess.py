"""`capcli preprocess`"""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from capcli.cli.console import (
    show_fields,
    show_json,
    show_table,
)
from capcli.cli.options import Command, RepeatCheckingCommand, add_options
from capcli.config.preprocessing import READERS, DatasetOptions, ReaderSpec
from capcli.errors import format_truncated_list
from capcli.runtime.process_group import ProcessGroup

app = typer.Typer(
    help="Read a dataset, and encode its images into the feature store.", no_args_is_help=True
)


def _create_subcommand(kind: str, reader: ReaderSpec) -> Command:
    if reader.source:
        argument = typer.Argument(..., metavar=reader.source[0], help=reader.source[1])
    else:
        default = f"./data/{kind}, then ./{kind}"
        argument = typer.Argument(
            None, metavar="ROOT", help="The dataset's root directory.", show_default=default
        )

    def run_single_source(
        explicit_options: dict[str, Any], as_json: bool, source: Path | None = argument
    ) -> None:
        _run_preprocess(kind, source, explicit_options, as_json)

    def run_multiple_sources(
        explicit_options: dict[str, Any], as_json: bool, source: list[Path] = argument
    ) -> None:
        _run_preprocess(kind, source, explicit_options, as_json)

    return add_options(*reader.option_groups, DatasetOptions)(
        run_multiple_sources if reader.accepts_multiple_sources else run_single_source
    )


for name, entry in READERS.items():
    example = f"Example: capcli preprocess {name} {entry.example}"
    app.command(name, cls=RepeatCheckingCommand, help=entry.summary, epilog=example)(
        _create_subcommand(name, entry)
    )


def _run_preprocess(
    kind: str, source: Path | list[Path] | None, explicit_options: dict[str, Any], as_json: bool
) -> None:
    from capcli.api.preprocess import preprocess
    from capcli.report.preprocess_summary import format_input_summary

    result = preprocess(kind, source, **explicit_options)
    if not ProcessGroup.from_environment().is_main:
        return
    if as_json:
        show_json(asdict(result) | {"skipped": [entry._asdict() for entry in result.skipped]})
        return
    noun, counts = (
        ("Questions", result.questions) if result.questions else ("Captions", result.captions)
    )
    columns = {"Cases": result.cases, "Images": result.images, noun: counts}
    columns = {name: split_counts for name, split_counts in columns.items() if split_counts}
    rows = [
        (split, *(split_counts.get(split, 0) for split_counts in columns.values()))
        for split in result.images
    ]
    show_table(["Split", *columns], rows, f"Dataset {result.dataset}")
    show_fields(
        {
            **format_input_summary(result.columns, result.example),
            "Features": result.features,
            "Encoded": f"{result.encoded:,} images, and {result.cached:,} were already stored",
            "Vocabulary": f"{result.vocabulary:,} {result.tokenizer}s",
            "Unknown words": f"{result.unknown_rate:.1%} of the training text",
            "Skipped": f"{len(result.skipped):,}",
        }
    )
    names_by_reason = defaultdict(list)
    for path, reason in result.skipped:
        names_by_reason[reason].append(Path(path).name)
    for reason, names in list(names_by_reason.items())[:20]:
        show_fields({"": f"{format_truncated_list(names, 3)}: {reason}"})
    if len(names_by_reason) > 20 or any(len(names) > 3 for names in names_by_reason.values()):
        show_fields({"": "--json lists all skipped inputs."})
