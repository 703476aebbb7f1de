"""Protection from pruning: leases of running commands, and workspaces that share a store."""

import json
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from capcli.config.recipe import Recipe
from capcli.errors import CapcliError
from capcli.media.images import compute_content_key
from capcli.workspace.files import acquire_file_lock, write_atomically
from capcli.workspace.layout import Workspace


def lock_leases(store: Path) -> AbstractContextManager[bool]:
    """Return a lock that blocks lease changes, so that pruning sees every lease."""
    return acquire_file_lock(store / ".lock")


def acquire_lease(store: Path, recipe: Recipe, keys: Collection[str]) -> None:
    """Protect `keys` of `recipe` from `store prune` until `release_leases` is called."""
    text = json.dumps({"recipe": recipe.family, "keys": sorted(keys)})
    with lock_leases(store):
        write_atomically(
            store / "pending" / f"{compute_content_key(text.encode())[:32]}.json", text
        )


def release_leases(store: Path, recipe: Recipe, keys: set[str]) -> None:
    """Delete every lease that `keys` covers, including those of interrupted commands."""
    with lock_leases(store):
        for path, family, leased_keys in list(iterate_leases(store)):
            if family == recipe.family and leased_keys <= keys:
                path.unlink(missing_ok=True)


def iterate_leases(store: Path) -> Iterator[tuple[Path, str, set[str]]]:
    """Yield the path, the recipe family and the keys of each lease."""
    for path in sorted(store.glob("pending/[!.]*.json")):
        with suppress(FileNotFoundError, ValueError):
            fields = json.loads(path.read_bytes())
            yield path, fields["recipe"], set(fields["keys"])


def register_workspace(workspace: Workspace) -> None:
    """Record the workspace's path in an external store, so that pruning retains its features.

    The entry's name contains the workspace ID, which distinguishes it from another workspace at the
    same path.
    """
    root, store = workspace.root.resolve(), workspace.store.resolve()
    if store.parent == root or not root.is_dir():
        return
    if not _read_workspace_id(root):
        write_atomically(root / ".capcli-id", uuid.uuid4().hex)
    workspace_id, path_hash = _read_workspace_id(root), compute_content_key(os.fsencode(root))[:32]
    entry = store / "workspaces" / f"{workspace_id}-{path_hash}.txt"
    if not entry.exists():
        write_atomically(entry, os.fsencode(root))
    for previous_entry in store.glob(f"workspaces/{workspace_id}-*.txt"):
        if (
            _read_workspace_id(_read_registered_root(previous_entry)) != workspace_id
        ):  # the workspace has moved
            previous_entry.unlink(missing_ok=True)


def refresh_workspace_registration(workspace: Workspace) -> None:
    """Update the registered path, in case the workspace has moved.

    Errors are ignored, because a read-only command may lack write permission.
    """
    if workspace.store.is_dir() and workspace.list_datasets():
        with suppress(CapcliError, OSError):
            register_workspace(workspace)


def list_sharing_workspaces(workspace: Workspace) -> list[Workspace]:
    """Return all workspaces that use the store. Raise `CapcliError` if one is unreachable."""
    roots = {workspace.root, workspace.store.resolve().parent}
    for entry in workspace.store.glob("workspaces/[!.]*.txt"):
        root, workspace_id = (
            _read_registered_root(entry),
            entry.stem.rpartition("-")[0],
        )  # version 1 had no IDs
        if not root.is_dir() or workspace_id not in ("", _read_workspace_id(root)):
            raise CapcliError(
                f"The workspace registered at {root} shares this store but cannot be reached, so "
                "the features it uses cannot be determined. If it has moved, run `capcli info "
                f"--workspace NEW_PATH`. After that, or if it no longer exists, delete {entry}."
            )
        roots.add(root)
    return [Workspace(root) for root in roots]


def _read_registered_root(entry: Path) -> Path:
    return Path(os.fsdecode(entry.read_bytes()))


def _read_workspace_id(root: Path) -> str | None:
    try:
        return uuid.UUID((root / ".capcli-id").read_text()).hex
    except OSError, ValueError:
        return None
