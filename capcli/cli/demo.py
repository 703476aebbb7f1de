"""`capcli demo`"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from capcli.cli.console import show_command
from capcli.cli.options import add_options
from capcli.config.general import HardwareOptions, LocalWeightsOptions, OverwriteOptions
from capcli.config.options import Options
from capcli.errors import CapcliError
from capcli.workspace.files import write_atomically

_ENCODER = "resnet18.a1_in1k"
_MARKER_FILE_NAME = ".capcli-demo"


@add_options(LocalWeightsOptions, OverwriteOptions, HardwareOptions, json=False)
def demo(
    explicit_options: dict[str, Any],
    context: typer.Context,
    directory: Annotated[
        Path, typer.Argument(help="Directory for the images, workspace and figures.")
    ] = Path("capcli-demo"),
    scenes: Annotated[
        int, typer.Option(help="Number of scenes to generate.", min=20, max=100_000)
    ] = 600,
) -> None:
    """Run the whole pipeline on synthetic scenes. No dataset is needed.

    Example: capcli demo
    """
    from capcli.annotations.datasets.synthetic import generate_scenes
    from capcli.dataset.dataset_file import Dataset
    from capcli.outputs.overwrite_guard import Outputs
    from capcli.workspace.layout import Workspace

    if (
        directory.exists()
        and any(directory.iterdir())
        and not (directory / _MARKER_FILE_NAME).exists()
    ):
        raise CapcliError(
            f"{directory} contains other files. Specify a new directory: capcli demo DIRECTORY"
        )
    write_atomically(directory / _MARKER_FILE_NAME, "")
    workspace, reporter, root_context = (
        Workspace(directory / "work"),
        explicit_options["reporter"],
        context.find_root(),
    )
    overwrite = ["--overwrite"] if "overwrite" in explicit_options else []
    weight_flags, hardware_flags = (
        _format_flags(explicit_options, LocalWeightsOptions),
        _format_flags(explicit_options, HardwareOptions),
    )

    def run_command(*arguments: object) -> None:
        command_line = list(map(str, (*arguments, *hardware_flags, "--workspace", workspace.root)))
        show_command(shlex.join(["capcli", *command_line]))
        if status := root_context.command.main(command_line, "capcli", standalone_mode=False):
            raise typer.Exit(status)

    reporter.note(f"Generating {scenes:,} scenes in {directory / 'scenes'}.")
    table = generate_scenes(directory / "scenes", scenes, Outputs(overwrite=bool(overwrite)))
    with _disable_shared_store():
        run_command(
            "preprocess", "custom", table, "--encoder", _ENCODER, *weight_flags, "--overwrite"
        )
        run_command("train", "--name", "demo", "--width", 128, "--epochs", 12, "--overwrite")
        run_command("evaluate", "--report", directory / "report.html", *overwrite)
        test_records = Dataset.load(workspace.get_dataset_path("custom")).get_split("test")[:3]
        images = [table.with_name(record.image.name) for record in test_records]
        run_command("caption", *images, "--attention", directory / "attention", *overwrite)
    reporter.note(f"Open {directory / 'report.html'} and the figures in {directory / 'attention'}.")


def _format_flags(explicit_options: dict[str, Any], group: type[Options]) -> list[object]:
    names = [name for name in group.model_fields if name in explicit_options]
    return [
        argument for name in names for argument in (group.get_flag(name), explicit_options[name])
    ]


@contextmanager
def _disable_shared_store() -> Iterator[None]:
    shared_store = os.environ.pop("CAPCLI_STORE", None)
    try:
        yield
    finally:
        if shared_store is not None:
            os.environ["CAPCLI_STORE"] = shared_store
