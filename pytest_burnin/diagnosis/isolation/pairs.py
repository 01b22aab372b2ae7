"""What a search asks and concludes, its rounds of disjoint pairs, and their measurements so far."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass

Group = tuple[str, ...]
Answer = bool | None  # good, bad, or not measured


@dataclass
class Isolation:
    """Each item is in exactly one of `guilty`, `cleared` and `unexplained`."""

    guilty: list[str]
    leaves: list[str]  # the leaf or its uplinks; an item is never guilty for its leaf's fault
    cleared: list[str]  # shown to work, if only within their own leaf when that is in `leaves`
    unexplained: list[str]
    rounds: int


# Yields one round of disjoint groups, and is sent an answer for each.
Search = Generator[list[Group], list[Answer], Isolation]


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


_LEAST_FOR_A_RATE = 12


class PairRecord:
    """Items on an unknown leaf are taken to share one, which is never named."""

    def __init__(self, items: Sequence[str], leaf_of: Mapping[str, str]) -> None:
        self.items = list(dict.fromkeys(items))
        self.leaf = {item: leaf_of.get(item, UNKNOWN_LEAF) for item in self.items}
        self.members = by_leaf(self.items, leaf_of)
        self.rounds = 0
        self.met: dict[str, list[str]] = {item: [] for item in self.items}
        self.failed_with: dict[str, list[str]] = {}
        self.passes = dict.fromkeys(self.items, 0)
        self.passes_within = dict.fromkeys(self.items, 0)
        self.unmeasured: Counter[str] = Counter()
        self.within: list[tuple[str, str, bool]] = []
        self.across: list[tuple[str, str, bool]] = []
        self.crossed: set[str] = set()  # leaves with a good pair to another
        self._retests: list[bool] = []

    def add(self, pairs: Sequence[Group], answers: Sequence[Answer]) -> None:
        self.rounds += 1
        for (one, other), good in zip(pairs, answers, strict=True):
            self.met[one].append(other)
            self.met[other].append(one)
            if good is None:
                self.unmeasured.update((one, other))
                continue
            near = self.leaf[one] == self.leaf[other]
            (self.within if near else self.across).append((one, other, good))
            if near and self.passes[one] and self.passes[other]:
                self._retests.append(good)
            for item, partner in ((one, other), (other, one)):
                if not good:
                    self.failed_with.setdefault(item, []).append(partner)
                    continue
                self.passes[item] += 1
                if near:
                    self.passes_within[item] += 1
                else:
                    self.crossed.add(self.leaf[item])

    def failures(self, item: str) -> Sequence[str]:
        return self.failed_with.get(item, ())

    def failures_within(self, item: str) -> list[str]:
        return [other for other in self.failures(item) if self.leaf[other] == self.leaf[item]]

    @property
    def noise(self) -> float:
        """How often two items of one leaf fail together after each has passed."""
        return self._retests.count(False) / max(len(self._retests), _LEAST_FOR_A_RATE)
