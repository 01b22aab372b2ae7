"""Finds the fewest parts that explain the bad cells of a matrix of pairs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import TypeVar

Part = TypeVar("Part", bound=Hashable)
Pair = tuple[Part, Part]

_MOST_IN_A_GROUP = 8


def blame_pairs(
    pairs: Collection[Pair[Part]], bad: Collection[Pair[Part]]
) -> tuple[dict[Part, list[Pair[Part]]], list[Pair[Part]]]:
    """The parts to blame, with their bad pairs; and the bad pairs that no part explains.

    A part is blamed if more than half of its row, or of its column, is bad. That takes two
    pairs, since one cannot say which of its ends is at fault, and a good pair to stand against.
    """
    blamed: dict[Part, list[Pair[Part]]] = {}
    left, unexplained = list(pairs), [pair for pair in pairs if pair in bad]
    while unexplained and len(unexplained) < len(left):
        lengths = Counter((end, pair[end]) for pair in left for end in (0, 1))
        lines = Counter((end, pair[end]) for pair in unexplained for end in (0, 1))
        (end, part), count = lines.most_common(1)[0]
        if count < 2 or 2 * count <= lengths[end, part]:
            break
        blamed[part] = [pair for pair in unexplained if part in pair]
        left, unexplained = ([p for p in each if part not in p] for each in (left, unexplained))
    return blamed, unexplained


def peer_groups(gpus: Sequence[Part], has_fabric: bool) -> list[list[Part]]:
    """Groups that hold every pair, each for a load of its own.

    Without NVSwitches, CUDA gives a GPU eight peers, and torch never lets go of one.
    """
    if has_fabric or len(gpus) <= _MOST_IN_A_GROUP:
        return [list(gpus)]
    half = _MOST_IN_A_GROUP // 2
    blocks = [gpus[first : first + half] for first in range(0, len(gpus), half)]
    return [[*one, *other] for one, other in itertools.combinations(blocks, 2)]
