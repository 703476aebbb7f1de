"""Random blocks of groups, within which the permutation test exchanges outputs."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

import numpy as np

_TARGET_PAIR_COUNT = 5000  # mismatched pairs to measure; larger inputs get about one per example
_SMALL_GROUP_COUNT = 64  # below this, blocks grow so that there are enough distinct permutations
_MAX_PARTNERS_PER_STRATUM = 16

Group = dict[Hashable, list[int]]  # its example indices, by stratum
Block = list[Group]  # at least two groups with the same strata


def partition_into_blocks(
    labels: np.ndarray, strata: Sequence[Hashable], generator: np.random.Generator
) -> list[Block]:
    """Return blocks in random order, given each example's group label and stratum.

    No group is in two blocks, so the blocks are independent. A group that has the strata of no
    other is paired with one that shares some, and only those examples are included.
    """
    groups_by_label: dict[int, Group] = defaultdict(dict)
    for index, (label, stratum) in enumerate(zip(labels.tolist(), strata, strict=True)):
        groups_by_label[label].setdefault(stratum, []).append(index)
    groups = list(groups_by_label.values())
    groups_by_strata = defaultdict(list)
    for index in generator.permutation(len(groups)).tolist():
        groups_by_strata[frozenset(groups[index])].append(groups[index])

    block_size = max(
        2, 1 + _TARGET_PAIR_COUNT // len(labels), math.ceil(_SMALL_GROUP_COUNT / len(groups))
    )
    blocks = []
    for members in groups_by_strata.values():
        # Groups of equal size are exactly exchangeable, so they are made adjacent.
        members.sort(key=count_examples)
        block_count = min(math.ceil(len(members) / block_size), len(members) // 2)
        blocks += [
            members[len(members) * i // block_count : len(members) * (i + 1) // block_count]
            for i in range(block_count)
        ]
    blocks += _pair_by_overlap([same[0] for same in groups_by_strata.values() if len(same) == 1])
    return [blocks[index] for index in generator.permutation(len(blocks))]


def count_examples(group: Group) -> int:
    return sum(map(len, group.values()))


def _pair_by_overlap(groups: Sequence[Group]) -> Iterator[Block]:
    """Greedily pair each group with the unpaired one that shares the most strata with it."""
    unpaired: dict[Hashable, dict[int, None]] = defaultdict(dict)  # ordered sets, by stratum
    for index, group in enumerate(groups):
        for stratum in group:
            unpaired[stratum][index] = None
    partners = set()
    for index, group in enumerate(groups):
        if index in partners:
            continue
        overlaps: Counter[int] = Counter()
        for stratum in group:
            del unpaired[stratum][index]
            overlaps.update(islice(unpaired[stratum], _MAX_PARTNERS_PER_STRATUM))
        for partner, _ in overlaps.most_common(1):
            partners.add(partner)
            for stratum in groups[partner]:
                del unpaired[stratum][partner]
            shared = [stratum for stratum in group if stratum in groups[partner]]
            yield [{s: member[s] for s in shared} for member in (group, groups[partner])]
