"""`capcli store`"""

import sys
from typing import Annotated, Any

import typer

from capcli.cli.console import show_error, show_fields, show_json, show_table
from capcli.cli.options import add_options
from capcli.config.general import GeneralOptions
from capcli.errors import CapcliError, format_truncated_list
from capcli.workspace.files import format_size
from capcli.workspace.layout import Workspace

app = typer.Typer(help="Verify or prune the feature store.", no_args_is_help=True)


@app.command(epilog="Example: capcli store verify")
@add_options(GeneralOptions)
def verify(explicit_options: dict[str, Any], as_json: bool) -> None:
    """Verify the checksum of every image's stored features."""
    from capcli.features.store.maintenance import verify_store

    result = verify_store(
        Workspace(explicit_options.get("workspace")).store, explicit_options["reporter"]
    )
    if as_json:
        show_json(
            {"shards": result.shards, "images": result.images, "damaged": list(result.damaged)}
        )
    else:
        show_fields({"Shards": f"{result.shards:,}", "Verified images": f"{result.images:,}"})
    for error in result.damaged.values():
        show_error(error)
    if result.damaged:
        raise typer.Exit(1)


@app.command(epilog="Example: capcli store prune --yes")
@add_options(GeneralOptions)
def prune(
    explicit_options: dict[str, Any],
    as_json: bool,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without confirmation.")] = False,
) -> None:
    """Show the features that no dataset uses, then remove them."""
    from capcli.features.store import maintenance
    from capcli.features.store.leases import refresh_workspace_registration

    workspace, reporter = Workspace(explicit_options.get("workspace")), explicit_options["reporter"]
    if not workspace.root.is_dir():
        raise CapcliError(f"The workspace {workspace.root} does not exist.")
    refresh_workspace_registration(workspace)
    plan = maintenance.plan_prune(workspace)
    if plan.lease_paths:
        reporter.note(
            "The features of unfinished commands are kept. To release them, delete "
            f"{format_truncated_list(plan.lease_paths)}."
        )
    unused = {str(recipe): count for recipe, count in plan.count_unused_entries().items()}
    if plan.stale_files:
        unused["damaged or unfinished files"] = len(plan.stale_files)
    size = plan.count_bytes()
    if unused and not as_json:
        show_table(["Unused", "Count"], unused.items())
    prompt = f"Remove {format_size(size)}?"
    is_confirmed = bool(unused) and (
        yes or (sys.stdin.isatty() and typer.confirm(prompt, err=True))
    )
    if is_confirmed:
        size = maintenance.prune_store(workspace, plan)
        reporter.note(f"Removed {format_size(size)}.")
    else:
        reporter.note(
            f"Nothing removed. --yes frees {format_size(size)}."
            if unused
            else "No unused features."
        )
    if as_json:
        show_json({"unused": unused, "bytes": size, "removed": is_confirmed})
