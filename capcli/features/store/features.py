"""Reading and writing the features of one recipe by content key."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from capcli.config.recipe import Recipe
from capcli.errors import CapcliError, DamagedFileError
from capcli.features.store.shard import Shard
from capcli.media.bags import Features

SHARD_FLUSH_SECONDS = 45
SHARD_FLUSH_BYTES = 2**28


class FeatureSet:
    """The stored grids or bags of one recipe, indexed by content key."""

    def __init__(self, store: Path, recipe: Recipe) -> None:
        self.recipe = recipe
        self.directory = store / recipe.name
        self.refresh()

    def refresh(self) -> None:
        """Rebuild the index from the shards on disk."""
        self.shards: list[Shard] = []
        self.unreadable: dict[Path, DamagedFileError] = {}
        self._rows: dict[str, tuple[Shard, int]] = {}
        self._verified_keys: set[str] = set()
        for path in list_shard_paths(self.directory):
            try:
                self._index_shard(Shard.open(path))
            except DamagedFileError as error:
                self.unreadable[path] = error
            except FileNotFoundError:  # another process has just replaced it
                return self.refresh()
        return None

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def size(self) -> int:
        return sum(shard.count_bytes(range(len(shard.keys))) for shard in self.shards)

    def read(self, key: str) -> Features:
        """Return the features for `key`, verifying their checksum on the first read."""
        try:
            return self._read(key)
        except FileNotFoundError:  # another process has pruned or repaired a shard
            self.refresh()
            return self._read(key)

    @contextmanager
    def open_writer(self) -> Iterator[Callable[[str, Features], None]]:
        """Yield a function that adds an entry. Entries are flushed even after an exception."""
        pending: dict[str, Features] = {}
        start_time, pending_bytes = time.monotonic(), 0

        def flush_shard() -> None:
            nonlocal start_time, pending_bytes
            entries = dict(pending)
            pending.clear()
            if entries:
                self._index_shard(Shard.write(self.directory, self.recipe, entries))
            start_time, pending_bytes = time.monotonic(), 0

        def add_entry(key: str, features: Features) -> None:
            nonlocal pending_bytes
            pending[key] = features
            pending_bytes += sum(array.nbytes for array in features if array is not None)
            if (
                pending_bytes >= SHARD_FLUSH_BYTES
                or time.monotonic() - start_time > SHARD_FLUSH_SECONDS
            ):
                flush_shard()

        try:
            yield add_entry
        finally:
            flush_shard()

    def repair(self, keys: Collection[str]) -> list[Path]:
        """Remove corrupt entries from the shards that contain `keys`.

        Unreadable shards are renamed to `.damaged`. Returns the paths of all affected shards.
        """
        repaired_paths = list(self.unreadable)
        for path in repaired_paths:
            with suppress(FileNotFoundError):
                path.rename(path.with_suffix(".damaged"))
        matching_shards = [shard for shard in self.shards if any(key in keys for key in shard.keys)]
        with ThreadPoolExecutor(4) as pool:
            for shard, intact_rows in zip(
                matching_shards, pool.map(find_intact_rows, matching_shards), strict=True
            ):
                if len(intact_rows) < len(shard.keys):
                    shard.retain_rows(intact_rows)
                    repaired_paths.append(shard.path)
        if repaired_paths:
            self.refresh()
        return repaired_paths

    def _index_shard(self, shard: Shard) -> None:
        self.shards.append(shard)
        self._rows.update((key, (shard, row)) for row, key in enumerate(shard.keys))

    def _read(self, key: str) -> Features:
        if key not in self._rows:
            raise next(iter(self.unreadable.values()), None) or CapcliError(
                f"{self.directory} has no features for key {key}. Run `capcli preprocess` again."
            )
        shard, row = self._rows[key]
        if key not in self._verified_keys:
            shard.verify_row(row)
            self._verified_keys.add(key)
        return shard.read(row)


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.h5"))


def find_intact_rows(shard: Shard) -> list[int]:
    return [row for row in range(len(shard.keys)) if shard.is_intact(row)]


def list_stored_recipes(store: Path) -> list[Recipe]:
    """Return the recipes that have at least one readable shard."""
    recipes = []
    for directory in sorted(store.glob("*/")):
        for path in list_shard_paths(directory):
            with suppress(DamagedFileError, FileNotFoundError):
                recipes.append(Shard.open(path).recipe)
                break
    return recipes
