"""A permutation test of whether a system's outputs depend on the image.

Outputs are exchanged between whole groups, because the examples of one group are not independent.
Scoring each permutation from text would be too slow. So the groups are partitioned into random
blocks, every pair within a block is measured once, and a permutation is a sum of those statistics.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import cycle, permutations

import numpy as np

from capcli.evaluation.blocks import Block, count_examples, partition_into_blocks
from capcli.evaluation.bootstrap import (
    SIGNIFICANCE_LEVEL,
    Measurement,
    Scores,
    sum_rows_by_index,
    to_scores,
)

PERMUTATION_COUNT = 999
_MAX_PERMUTED_GROUPS = 2500  # beyond this, the p-value comes from a random sample of the blocks
_TIE_TOLERANCE = 1e-6

# Maps output indices and reference indices to the statistics of those pairs.
PairMeasurer = Callable[[np.ndarray, np.ndarray], Measurement]


@dataclass(frozen=True)
class PermutationResult:
    """The scores of a system's outputs against the references of other groups."""

    scores: Scores
    p_value: float  # one-sided, for all the scores together
    uses_image: bool  # whether `p_value` is below the significance level
    example_count: int  # the examples whose outputs were exchanged; the others keep theirs


def run_permutation_test(
    measurement: Measurement, strata: Sequence[Hashable], measure_pairs: PairMeasurer
) -> PermutationResult | None:
    """Test whether the outputs score higher against their own references than against others.

    Outputs are exchanged only between examples with equal `strata`. Returns None if no stratum
    spans two groups.
    """
    generator = np.random.default_rng(0)
    blocks = partition_into_blocks(measurement.groups, strata, generator)
    if not blocks:
        return None
    changes = _measure_changes(measurement, blocks, measure_pairs)
    totals = measurement.stack_statistics().sum(0)
    mean_change = sum(change.sum((0, 1)) / (len(change) - 1) for change in changes)

    sample_count = np.searchsorted(np.cumsum(list(map(len, blocks))), _MAX_PERMUTED_GROUPS) + 1
    permuted_changes = _sum_permuted_changes(changes[:sample_count], generator)
    p_value = _compute_p_value(measurement.score_totals(totals + permuted_changes))
    return PermutationResult(
        # The clip removes negative rounding errors from sums that are zero.
        to_scores(measurement.score_totals(np.clip(totals + mean_change, 0, None))),
        p_value,
        p_value < SIGNIFICANCE_LEVEL,
        sum(count_examples(group) for block in blocks for group in block),
    )


def _measure_changes(
    measurement: Measurement, blocks: Sequence[Block], measure_pairs: PairMeasurer
) -> list[np.ndarray]:
    """Return an array (groups, groups, columns) for each block.

    Cell [i, j] is the change in the summed statistics when group i gets the outputs of group j.
    """
    pairs, offsets = [], [0]
    for block in blocks:
        for (i, group), (j, other) in permutations(enumerate(block), 2):
            cell = offsets[-1] + i * len(block) + j
            pairs += [
                (output_index, reference_index, cell)
                for stratum, indices in group.items()
                for reference_index, output_index in zip(indices, cycle(other[stratum]))
            ]
        offsets.append(offsets[-1] + len(block) ** 2)
    output_indices, reference_indices, cells = np.array(pairs).T
    mismatched = measure_pairs(output_indices, reference_indices).stack_statistics()
    matched = measurement.stack_statistics()[reference_indices]
    # The last cell is on a diagonal, so no pair fills it.
    changes = np.pad(sum_rows_by_index(mismatched - matched, cells), ((0, 1), (0, 0)))
    return [
        changes[start : start + len(block) ** 2].reshape(len(block), len(block), -1)
        for block, start in zip(blocks, offsets, strict=False)
    ]


def _sum_permuted_changes(
    changes: Sequence[np.ndarray], generator: np.random.Generator
) -> np.ndarray:
    """Return the total change (1 + PERMUTATION_COUNT, columns), with the identity first."""
    cells = np.concatenate([change.reshape(-1, change.shape[-1]) for change in changes])
    sizes = np.array(list(map(len, changes)))
    block_indices = np.repeat(np.arange(len(sizes)), sizes)
    row_lengths = sizes[block_indices]
    # A group's offset plus the index of any group in its block is the cell of that pair.
    offsets = np.cumsum(row_lengths) - row_lengths - (np.cumsum(sizes) - sizes)[block_indices]
    totals, ones = np.zeros((1 + PERMUTATION_COUNT, cells.shape[1])), np.ones(len(offsets))
    for total in totals[1:]:
        order = np.argsort(block_indices + generator.random(len(offsets)))
        total += ones @ cells.take(offsets + order, 0)
    return totals


def _compute_p_value(scores: dict[str, np.ndarray]) -> float:
    """Rank the identity, at index 0, by the sum of the standardized scores."""
    combined = np.zeros(1 + PERMUTATION_COUNT)
    for values in scores.values():
        if (deviation := values.std()) > _TIE_TOLERANCE:
            combined += (values - values[0]) / deviation
    return float((combined >= -_TIE_TOLERANCE).mean())
