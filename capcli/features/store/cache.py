"""The user cache for expensive features, so that captioning files creates no workspace."""

from pathlib import Path

from platformdirs import user_cache_path

from capcli.features.store.features import list_shard_paths
from capcli.workspace.layout import Workspace

MAX_CACHE_BYTES = 2**30


def select_file_store(workspace: Workspace) -> Path:
    """Return the workspace's store if the workspace exists or is explicit, else the user cache."""
    return (
        workspace.store
        if workspace.is_explicit or workspace.root.is_dir()
        else _get_cache_directory()
    )


def evict_oldest_shards(store: Path) -> None:
    """Delete the oldest shards beyond `MAX_CACHE_BYTES`, if `store` is the user cache.

    The cache directory is created with owner-only permissions. Other stores are not modified.
    """
    if store != _get_cache_directory():
        return
    store.mkdir(0o700, parents=True, exist_ok=True)
    shard_stats = {
        path: path.stat() for directory in store.glob("*/") for path in list_shard_paths(directory)
    }
    total_bytes = 0
    for path in sorted(shard_stats, key=lambda path: -shard_stats[path].st_mtime_ns):
        total_bytes += shard_stats[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _get_cache_directory() -> Path:
    return user_cache_path("capcli") / "features"
