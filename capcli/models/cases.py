"""Concatenate a case's views into one sequence of locations, and collate cases into `Inputs`."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from capcli.config.recipe import Recipe
from capcli.limits import MAX_VIEWS
from capcli.media.attention import Layout
from capcli.media.bags import Features
from capcli.models.inputs import Inputs

# The views of a case are pooled to this many locations in total, which leaves at least one per
# view.
MAX_CASE_LOCATIONS = MAX_VIEWS
MAX_BATCH_LOCATIONS = 16_384  # including padding, for cases of different sizes
# Locations times tokens: the attention scores that the backward pass keeps in memory.
MAX_BATCH_ATTENTION_SCORES = 2**21


def collate_cases(
    cases: Sequence[Sequence[Features]], recipe: Recipe, prompt: Tensor | None = None
) -> Inputs:
    """Collate stored features, one sequence of views per case, into a padded batch."""
    if not recipe.is_bag and all(len(views) == 1 for views in cases):
        rows = torch.from_numpy(np.stack([view.rows for (view,) in cases]))
        return Inputs.from_rows(rows, recipe.pooled, prompt)
    downsampled_cases = (_downsample_bags(views) if recipe.is_bag else views for views in cases)
    return join_views(
        [[torch.tensor(view.rows) for view in views] for views in downsampled_cases], recipe, prompt
    )


def join_views(
    cases: Sequence[Sequence[Tensor]], recipe: Recipe, prompt: Tensor | None = None
) -> Inputs:
    """Concatenate each case's views, given as stored rows (L, D), and pad them into a batch."""
    locations, view_indices, pooled_tokens = [], [], []
    for views in cases:
        if not recipe.is_bag:
            grids = Inputs.from_rows(torch.stack(list(views)), recipe.pooled)
            pooled_tokens += [] if grids.pooled is None else [grids.pooled]
            views = _downsample_grids(
                grids.features, recipe.grid, _compute_grid_size(recipe, len(views))
            ).unbind()
        locations.append(torch.cat(list(views)))
        view_indices.append(
            torch.cat([torch.full([len(rows)], index) for index, rows in enumerate(views)])
        )
    features = pad_sequence(locations, batch_first=True)
    padded_indices = pad_sequence(view_indices, batch_first=True, padding_value=-1).to(
        features.device
    )
    pooled = pad_sequence(pooled_tokens, batch_first=True) if pooled_tokens else None
    return Inputs(features, padded_indices >= 0, pooled, prompt, padded_indices.clamp_min(0))


def count_locations(views: Sequence[Features], recipe: Recipe) -> int:
    """Return the number of locations of a case. For bags, the result is an upper bound."""
    if recipe.is_bag:
        return sum(min(len(view.rows), MAX_CASE_LOCATIONS // len(views)) for view in views)
    return len(views) * _compute_grid_size(recipe, len(views)) ** 2


def build_layouts(views: Sequence[Features], recipe: Recipe) -> list[Layout]:
    """Return, for each view of a case, the spatial layout of its locations."""
    if recipe.is_bag:
        bags = _downsample_bags(views)
        offsets = np.cumsum([0, *(len(bag.rows) for bag in bags[:-1])])
        return list(map(Layout.from_bag, bags, offsets, strict=True))
    grid_size = _compute_grid_size(recipe, len(views))
    return [Layout.from_grid(grid_size, index * grid_size**2) for index in range(len(views))]


def split_by_memory_budget(
    location_counts: Sequence[int], token_counts: Sequence[int] = ()
) -> list[slice]:
    """Split consecutive cases into batches that fit the memory budgets, including padding.

    `location_counts` and `token_counts` have one entry per case. A case that exceeds a budget by
    itself forms its own batch.
    """
    batches, start, max_locations, max_tokens = [], 0, 0, 0
    for index, (location_count, token_count) in enumerate(
        zip_longest(location_counts, token_counts, fillvalue=0)
    ):
        max_locations, max_tokens = max(max_locations, location_count), max(max_tokens, token_count)
        padded_size = (index + 1 - start) * max_locations
        if index > start and (
            padded_size > MAX_BATCH_LOCATIONS
            or padded_size * max_tokens > MAX_BATCH_ATTENTION_SCORES
        ):
            batches.append(slice(start, index))
            start, max_locations, max_tokens = index, location_count, token_count
    return [*batches, slice(start, len(location_counts))]


def _compute_grid_size(recipe: Recipe, view_count: int) -> int:
    return (
        recipe.grid
        if view_count == 1
        else min(recipe.grid, math.isqrt(MAX_CASE_LOCATIONS // view_count))
    )


def _downsample_grids(grids: Tensor, size: int, new_size: int) -> Tensor:
    """Average-pool grids (views, size**2, D) to (views, new_size**2, D)."""
    if new_size == size:
        return grids
    # Pool on the CPU: MPS requires the input size to be divisible by the output size.
    feature_maps = grids.mT.unflatten(2, (size, size)).float().cpu()
    return nn.functional.adaptive_avg_pool2d(feature_maps, new_size).flatten(2).mT.to(grids)


def _downsample_bags(views: Sequence[Features]) -> list[Features]:
    return [view.pool_rows(MAX_CASE_LOCATIONS // len(views)) for view in views]
