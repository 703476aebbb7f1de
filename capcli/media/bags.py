"""The feature rows of a view, and pooling of large bags to a size that attention can handle."""

import math
from typing import NamedTuple

import numpy as np

_PROJECTION_WIDTH = 64
_SEEDING_ROUNDS = 32
_ROWS_PER_CHUNK = 4096


class Features(NamedTuple):
    """An image's grid, or a bag of unordered rows such as the features of a slide's tiles."""

    rows: np.ndarray  # (L, D)
    tiles: np.ndarray | None = None  # float32 (T, 3): each tile's x, y and index into `rows`

    @classmethod
    def from_tiles(cls, rows: np.ndarray, coordinates: np.ndarray | None) -> Features:
        if coordinates is None:
            return cls(rows)
        return cls(rows, np.column_stack([coordinates, np.arange(len(rows))]).astype(np.float32))

    def pool_rows(self, max_rows: int) -> Features:
        """Return at most `max_rows` float16 rows. A larger bag is reduced to cluster means.

        Every tile contributes, and the result depends only on the bag.
        """
        if len(self.rows) <= max_rows:
            return Features(self.rows.astype(np.float16, copy=False), self.tiles)
        labels = _cluster_rows(self.rows, max_rows)
        clusters = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
        rows = np.array(
            [self.rows[indexes].mean(0, dtype=np.float32) for indexes in clusters], np.float16
        )
        if self.tiles is None:
            return Features(rows)
        tiles = self.tiles.copy()
        tiles[:, 2] = labels[tiles[:, 2].astype(int)]
        return Features(rows, tiles)


def _cluster_rows(rows: np.ndarray, max_clusters: int) -> np.ndarray:
    """Label each of `rows` (N, D) with its nearest seed, and return the labels (N,).

    Seeds are sampled as in k-means++, several per round. A row far from all seeds is more likely to
    become one, so a small lesion gets its own clusters.
    """
    rng, projected = np.random.default_rng(0), _project_rows(rows)
    squared_norms = np.square(projected).sum(1)
    labels, min_distances = np.zeros(len(rows), int), np.full(len(rows), np.inf, np.float32)
    weights, seed_count = np.ones(len(rows)), 0
    while seed_count < max_clusters and weights.any():
        new_seed_count = min(math.ceil(max_clusters / _SEEDING_ROUNDS), max_clusters - seed_count)
        seeds = rng.choice(len(rows), new_seed_count, p=weights / weights.sum())
        distances = (
            squared_norms[:, None] - 2 * projected @ projected[seeds].T + squared_norms[seeds]
        )
        nearest_seeds, new_distances = distances.argmin(1), distances.min(1).clip(0)
        is_closer = new_distances < min_distances
        labels[is_closer], min_distances[is_closer] = (
            seed_count + nearest_seeds[is_closer],
            new_distances[is_closer],
        )
        weights, seed_count = min_distances.astype(np.float64), seed_count + new_seed_count
    return np.unique(labels, return_inverse=True)[1]


def _project_rows(rows: np.ndarray) -> np.ndarray:
    """Apply a random projection (N, D) -> (N, 64), which approximately preserves distances."""
    directions = np.random.default_rng(1).standard_normal((rows.shape[1], _PROJECTION_WIDTH), "f4")
    starts = range(0, len(rows), _ROWS_PER_CHUNK)
    chunks = (rows[start : start + _ROWS_PER_CHUNK].astype(np.float32) for start in starts)
    projected = np.concatenate([chunk @ directions for chunk in chunks])
    return projected - projected.mean(0)
