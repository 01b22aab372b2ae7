"""Every measurement of a pair so far, by item."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from pytest_burnin.diagnosis.isolation.pairing import UNKNOWN_LEAF, by_leaf
from pytest_burnin.diagnosis.isolation.search import Answer, Group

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
