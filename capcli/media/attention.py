"""Per-word attention weights, and the spatial layout of locations in a case's views."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from capcli.media.bags import Features

NO_TILE = -1
_MAX_CELLS_PER_SIDE = 96

Box = tuple[float, float, float, float]  # left, top, right, bottom


class Layout(NamedTuple):
    """A grid of cells that covers one view's image, with the location of each cell."""

    cells: np.ndarray  # (rows, columns), each cell's location or NO_TILE
    is_bag: bool = False
    box: Box | None = None  # the slide region that the cells cover, in slide coordinates
    has_positions: bool = True  # False for a bag with no coordinates, whose cells are one row

    def to_heatmaps(self, weights: np.ndarray) -> np.ndarray:
        """Map `weights` (words, L) to heatmaps (words, rows, columns), with 0 for `NO_TILE`."""
        return weights[:, self.cells] * (self.cells != NO_TILE)

    @classmethod
    def from_grid(cls, side: int, first_location: int = 0) -> Layout:
        return cls(first_location + np.arange(side * side).reshape(side, side))

    @classmethod
    def from_bag(cls, bag: Features, first_location: int = 0) -> Layout:
        """Assign tiles to cells by coordinates. A bag without any gets one cell per row."""
        if bag.tiles is None:
            return cls(
                first_location + np.arange(len(bag.rows))[None], is_bag=True, has_positions=False
            )
        coordinates = bag.tiles[:, :2].astype(np.float64)
        origin, spacing = coordinates.min(0), _estimate_tile_spacing(coordinates)
        extent = np.ptp(coordinates, 0).max() + spacing
        step = spacing * math.ceil(extent / spacing / _MAX_CELLS_PER_SIDE)
        column_indexes, row_indexes = ((coordinates - origin + spacing / 2) // step).astype(int).T
        cells = np.full((row_indexes.max() + 1, column_indexes.max() + 1), NO_TILE)
        cells[row_indexes, column_indexes] = first_location + bag.tiles[:, 2]
        right, bottom = origin + step * np.array(cells.shape[::-1])
        return cls(cells, True, (origin[0], origin[1], right, bottom))


@dataclass(frozen=True)
class Attention:
    """The attention weights for each word of a caption."""

    words: list[str]
    weights: np.ndarray  # (words, L), summing to 1 over all the views
    layouts: list[Layout]  # one per view
    hard: bool

    @property
    def views(self) -> list[np.ndarray]:
        """One heatmap array (words, rows, columns) per view."""
        return [layout.to_heatmaps(self.weights) for layout in self.layouts]


def _estimate_tile_spacing(coordinates: np.ndarray) -> float:
    """Estimate the distance between adjacent tiles from their `coordinates` (N, 2).

    Only tiles in the same row or column are compared, since each tissue region may have its own
    grid.
    """
    steps = []
    for along, across in (coordinates.T, coordinates.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    if (distances := np.concatenate(steps)).any():
        return float(np.quantile(distances[distances > 0], 0.25, method="lower"))
    return (
        float(np.ptp(coordinates, 0).max() / math.sqrt(len(coordinates))) or 1.0
    )  # scattered points
