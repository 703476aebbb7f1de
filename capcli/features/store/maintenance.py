"""Verification of a feature store, and pruning of unreferenced features."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open

from capcli.config.recipe import Recipe
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.records import index_views_by_key
from capcli.errors import CapcliError, DamagedFileError
from capcli.features.store.features import (
    FeatureSet,
    find_intact_rows,
    list_shard_paths,
    list_stored_recipes,
)
from capcli.features.store.leases import iterate_leases, list_sharing_workspaces, lock_leases
from capcli.features.store.shard import Shard, create_damaged_shard_error
from capcli.progress import Reporter
from capcli.workspace.files import PARTIAL_SUFFIX
from capcli.workspace.layout import Workspace
from capcli.workspace.run import Run

_STALE_FILE_SECONDS = 3600
_UUID_GLOB = "[0-9a-f]" * 32  # matches capcli's file names; a store may also contain user files


@dataclass(frozen=True)
class Verification:
    shards: int
    images: int
    damaged: dict[Path, str]


def verify_store(store: Path, reporter: Reporter) -> Verification:
    paths = [path for directory in sorted(store.glob("*/")) for path in list_shard_paths(directory)]
    image_count, damaged = 0, {}
    with reporter.task("Verifying shards", len(paths)) as advance:
        for path in paths:
            try:
                shard = Shard.open(path)
            except CapcliError as error:
                damaged[path] = str(error)
            else:
                intact_count = len(find_intact_rows(shard))
                image_count += intact_count
                if intact_count < len(shard.keys):
                    reason = f"{len(shard.keys) - intact_count:,} of its checksums do not match"
                    damaged[path] = str(create_damaged_shard_error(path, reason))
            advance(1)
    return Verification(len(paths), image_count, damaged)


@dataclass(frozen=True)
class PrunePlan:
    """The entries and files that `store prune` would remove."""

    kept_rows: dict[Shard, list[int]] = field(default_factory=dict)  # per shard to rewrite
    stale_files: list[Path] = field(default_factory=list)  # damaged shards and partial files
    lease_paths: list[Path] = field(default_factory=list)  # leases of unfinished commands

    def count_unused_entries(self) -> dict[Recipe, int]:
        counts: dict[Recipe, int] = defaultdict(int)
        for shard, rows in self.kept_rows.items():
            counts[shard.recipe] += len(shard.keys) - len(rows)
        return counts

    def count_bytes(self) -> int:
        feature_bytes = sum(
            shard.count_bytes(set(range(len(shard.keys))) - set(rows))
            for shard, rows in self.kept_rows.items()
        )
        return feature_bytes + sum(path.stat().st_size for path in self.stale_files)


def plan_prune(workspace: Workspace) -> PrunePlan:
    plan = PrunePlan()
    # A command acquires a lease, writes shards, saves its dataset and releases the lease. Reading
    # shards, then leases, then datasets therefore finds every key that a concurrent command uses.
    feature_sets = [
        FeatureSet(workspace.store, recipe) for recipe in list_stored_recipes(workspace.store)
    ]
    leases = list(iterate_leases(workspace.store))
    used_keys = _collect_used_keys(list_sharing_workspaces(workspace))
    for path, family, keys in leases:
        plan.lease_paths.append(path)
        used_keys[family] |= keys
    for feature_set in feature_sets:
        keys = used_keys[feature_set.recipe.family]
        for shard in feature_set.shards:
            rows = [row for row, key in enumerate(shard.keys) if key in keys]
            if len(rows) < len(shard.keys):
                plan.kept_rows[shard] = rows
    plan.stale_files.extend(workspace.store.glob(f"*/{_UUID_GLOB}.damaged"))
    for path in workspace.store.glob(f"*/.{_UUID_GLOB}{PARTIAL_SUFFIX}"):
        if time.time() - path.stat().st_mtime > _STALE_FILE_SECONDS:
            plan.stale_files.append(path)
    return plan


def prune_store(workspace: Workspace, confirmed_plan: PrunePlan) -> int:
    """Remove the entries of `confirmed_plan` that are still unused. Return the bytes freed."""
    with lock_leases(workspace.store):
        confirmed_paths, current_plan = (
            {shard.path for shard in confirmed_plan.kept_rows},
            plan_prune(workspace),
        )
        plan = PrunePlan(
            {
                shard: rows
                for shard, rows in current_plan.kept_rows.items()
                if shard.path in confirmed_paths
            },
            [path for path in current_plan.stale_files if path in confirmed_plan.stale_files],
        )
        freed_bytes = plan.count_bytes()
        for shard, rows in plan.kept_rows.items():
            shard.retain_rows([row for row in rows if shard.is_intact(row)])
        for path in plan.stale_files:
            path.unlink(missing_ok=True)
    return freed_bytes


def _collect_used_keys(workspaces: list[Workspace]) -> dict[str, set[str]]:
    """Return the referenced keys by recipe family.

    A dataset's keys are referenced under its own recipes and those of all runs in its workspace.
    """
    used_keys: dict[str, set[str]] = defaultdict(set)
    for workspace in workspaces:
        runs = [variant for run in workspace.list_runs() for variant in (run, run.replacement)]
        run_recipes = [
            recipe for run in runs if run.config_path.exists() for recipe in _read_run_recipes(run)
        ]
        for name in workspace.list_datasets():
            dataset = Dataset.load(workspace.get_dataset_path(name))
            keys = index_views_by_key(dataset.records)
            for recipe in {*dataset.header.recipes, *run_recipes}:
                used_keys[recipe.family].update(keys)
    return used_keys


def _read_run_recipes(run: Run) -> list[Recipe]:
    """Return the run's initial recipe and, if the encoder was fine-tuned, its model's recipe."""
    config = run.read_config()
    recipes = [config.recipe]
    if config.schedule.finetune_encoder and run.model_path.exists():
        try:
            with safe_open(run.model_path, "np") as file:
                recipes.append(Recipe(**json.loads(file.metadata()["model"])["recipe"]))
        except (SafetensorError, ValueError, KeyError) as error:
            raise DamagedFileError(f"{run.model_path} is damaged. Restore or remove it.") from error
    return recipes
