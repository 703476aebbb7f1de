"""Out-of-distribution (OOD) detection for images.

The mean features of the training images lie near a low-dimensional subspace. An image whose
distance from that subspace exceeds a threshold is out of distribution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capcli.media.bags import Features

_MAX_DIRECTIONS = 128
_THRESHOLD_QUANTILE = 0.95  # the fraction of validation images that count as in-distribution


class OODDetector(NamedTuple):
    """The subspace and the distance threshold. The field names are stored as tensor names."""

    mean: Tensor  # (D)
    scale: Tensor  # (D)
    directions: Tensor  # (D, k), orthonormal
    threshold: Tensor  # on the distance from the span of `directions`

    @classmethod
    def fit(cls, training: Tensor, validation: Tensor, shifts: Tensor) -> OODDetector:
        """Fit the subspace to `training`, and calibrate the threshold on `validation`.

        Both are mean features (N, D). `shifts` (M, D) are feature differences that preserve the
        image's content; their leading directions are added to the subspace. With few images or
        channels, the subspace has fewer directions.
        """
        mean, std = training.mean(0), training.std(0)
        scale = 1 / std.clamp_min(0.1 * std.mean() + 1e-6)  # as for decoder inputs
        standardized = (training - mean) * scale
        direction_count = max(1, min(_MAX_DIRECTIONS, min(training.shape) // 4))
        # Subspace iteration finds the leading directions' span in a fraction of an SVD's time.
        directions = torch.randn(
            len(mean), direction_count, generator=torch.Generator().manual_seed(0)
        )
        for _ in range(8):
            directions = torch.linalg.qr(standardized.T @ (standardized @ directions)).Q
        if len(shifts):
            residuals = _compute_residuals(shifts * scale, directions)
            shift_directions = torch.linalg.svd(residuals, full_matrices=False).Vh[
                : max(1, direction_count // 4)
            ]
            directions = torch.linalg.qr(torch.cat([directions, shift_directions.T], 1)).Q
        detector = cls(mean, scale, directions, torch.zeros(()))
        return detector._replace(
            threshold=detector.compute_distances(validation).quantile(_THRESHOLD_QUANTILE)
        )

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return the distances (N) of standardized `features` (N, D) from the subspace."""
        return _compute_residuals((features - self.mean) * self.scale, self.directions).norm(dim=1)

    def detect_outliers(self, cases: Sequence[Sequence[Features]]) -> list[bool]:
        """Return whether each case is out of distribution."""
        return (self.compute_distances(compute_mean_features(cases)) > self.threshold).tolist()


def compute_mean_features(cases: Sequence[Sequence[Features]]) -> Tensor:
    """Return each case's mean feature (N, D), with equal weight for each view."""
    means = ([torch.tensor(view.rows).float().mean(0) for view in views] for views in cases)
    return torch.stack([torch.stack(view_means).mean(0) for view_means in means])


def _compute_residuals(rows: Tensor, directions: Tensor) -> Tensor:
    """Return the components of `rows` that are orthogonal to the span of `directions`."""
    return rows - rows @ directions @ directions.T
