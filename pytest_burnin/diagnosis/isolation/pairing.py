"""Rounds of disjoint pairs that exercise every item, across leaves where they can."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence

UNKNOWN_LEAF = ""
# A leaf that dwarfs the others could be crossed in full only in rounds that grow with it.
MOST_COVERING_ROUNDS = 3

Pair = tuple[str, str]


def by_leaf(items: Iterable[str], leaf_of: Mapping[str, str]) -> dict[str, list[str]]:
    members: dict[str, list[str]] = {}
    for item in items:
        members.setdefault(leaf_of.get(item, UNKNOWN_LEAF), []).append(item)
    return members


def covering_rounds(items: Sequence[str], leaf_of: Mapping[str, str]) -> list[list[Pair]]:
    """Every item is in at least one pair. One that `leaf_of` lacks is on an unknown leaf."""
    everyone = list(dict.fromkeys(items))
    if len(everyone) < 2:
        return []
    placed = [item for item in everyone if leaf_of.get(item)]
    unpaired = set(everyone)
    uncrossed = set(placed) if len(by_leaf(placed, leaf_of)) > 1 else set()
    rounds: list[list[Pair]] = []
    while (unpaired or uncrossed) and len(rounds) < MOST_COVERING_ROUNDS:
        pairs = _across([item for item in placed if item in uncrossed], leaf_of)
        busy = {item for pair in pairs for item in pair}
        # What is still owed a crossing is all on one leaf, so any other leaf's items will do.
        if owed := [item for item in placed if item in uncrossed and item not in busy]:
            home = leaf_of[owed[0]]
            others = [item for item in placed if item not in busy and leaf_of[item] != home]
            pairs += zip(owed, others, strict=False)
            busy = {item for pair in pairs for item in pair}
        uncrossed -= busy
        unpaired -= busy
        rest = [item for item in everyone if item in unpaired]
        if len(rest) % 2:
            rest += [item for item in everyone if item not in busy and item not in unpaired][:1]
        half = len(rest) // 2
        pairs += zip(rest[:half], rest[half : 2 * half], strict=True)
        unpaired.difference_update(rest[: 2 * half])
        rounds.append(pairs)
    return rounds


def _across(items: Sequence[str], leaf_of: Mapping[str, str]) -> list[Pair]:
    """As many pairs across leaves as there can be: the two fullest leaves give one item each."""
    members = list(by_leaf(items, leaf_of).values())

    def entry(leaf: int) -> tuple[int, int, int]:
        # Ties are scrambled, so that a leaf meets many others and its faults stand out as its own.
        left = len(members[leaf])
        return -left, pow(leaf + 1 + 7919 * left, 5, 1_000_003), leaf

    heap = sorted(map(entry, range(len(members))))
    pairs = []
    while len(heap) > 1:
        one, other = heapq.heappop(heap)[-1], heapq.heappop(heap)[-1]
        pairs.append((members[one].pop(0), members[other].pop(0)))
        for leaf in (one, other):
            if members[leaf]:
                heapq.heappush(heap, entry(leaf))
    return pairs
