"""The `capcli` command."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from capcli.cli import (
    ask,
    caption,
    compare,
    demo,
    evaluate,
    export,
    info,
    preprocess,
    serve,
    store,
    train,
)
from capcli.cli.console import ConsoleReporter, show_error
from capcli.cli.failures import describe_failure
from capcli.cli.options import RepeatCheckingCommand
from capcli.cli.process import flush_stdout, is_debug_enabled, set_up_process

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: capcli preprocess coco && capcli train && capcli caption img.jpg",
)
app.add_typer(preprocess.app, name="preprocess")
app.add_typer(store.app, name="store")
for command in (
    train.train,
    caption.caption,
    ask.ask,
    evaluate.evaluate,
    compare.compare,
    serve.serve,
    export.export,
    info.info,
    demo.demo,
):
    app.command(cls=RepeatCheckingCommand)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        from capcli.runtime.device import Runtime

        runtime = Runtime.select(reporter=ConsoleReporter())
        print(f"capcli {version('capcli')}, torch {version('torch')}, {runtime}")
        raise typer.Exit


@app.callback()
def _declare_root_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show versions and the device."
        ),
    ] = False,
) -> None:
    """Image captioning: preprocess, train, caption, evaluate."""


def get_command_flags(arguments: Sequence[str]) -> set[str]:
    """Return the flags of the command or subcommand with which `arguments` begin."""
    command: Any = typer.main.get_command(app)
    for name in arguments:
        if name not in getattr(command, "commands", ()):
            break
        command = command.commands[name]
    return {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}


def main() -> None:
    set_up_process()
    try:
        try:
            app(prog_name="capcli")
        finally:
            flush_stdout()
    except KeyboardInterrupt:  # raised outside typer's own handler
        sys.exit(130)
    except Exception as error:
        failure = describe_failure(error, get_command_flags(sys.argv[1:]))
        if failure is None or is_debug_enabled():
            raise
        show_error(failure.message)
        sys.exit(failure.exit_status)
