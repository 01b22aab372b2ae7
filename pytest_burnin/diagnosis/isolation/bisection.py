"""Finds items whose fault shows only in a large group.

A good group proves its members only if it is as large as one that failed. Those members then pad
every smaller subset up to that size, so that the fault still shows.
"""

from __future__ import annotations

import random
from collections.abc import Generator, Mapping, Sequence
from typing import TypeVar

from pytest_burnin.diagnosis.isolation.pairs import Answer, Group

T = TypeVar("T")
Steps = Generator[list[Group], list[Answer], T]

SMALLEST = 3  # pairs have been tried already
_CONFIRMATIONS = 3
_CONFIRM_AT_LEAST = 3  # candidates, even when each takes rounds of its own


class Bisection:
    """One attempt on a group that fails. It may find only some of the guilty."""

    def __init__(self, items: Sequence[str], leaf_of: Mapping[str, str], attempt: int) -> None:
        self._random = random.Random(attempt)
        self._leaf_of = leaf_of
        self._items = sorted(items, key=lambda item: leaf_of.get(item, ""))
        if attempt:
            self._random.shuffle(self._items)
        self._good: list[Group] = []
        self._size = len(items)
        self._padding: list[str] = []

    def run(self) -> Steps[list[str]]:
        everyone = tuple(self._items)
        bad = yield from self._halve(everyone)
        self._find_padding(bad)
        for base in dict.fromkeys((bad[0], everyone)):
            if not self._padding and (smaller := (yield from self._leave_out(base))):
                bad = smaller
                self._find_padding(bad)
        if not self._padding:
            return []
        proven = set(self._padding)
        suspects = [tuple(item for item in group if item not in proven) for group in bad]
        candidates = yield from self._narrow([group for group in suspects if group])
        return (yield from self._confirm(candidates))

    def _halve(self, everyone: Group) -> Steps[list[Group]]:
        """The smallest groups that fail without padding."""
        bad = [everyone]
        while min(map(len, bad)) >= 2 * SMALLEST:
            halves = [half for group in bad for half in _split(group, 2)]
            if not (failed := self._sort(halves, (yield halves))):
                break
            bad = failed
        return bad

    def _leave_out(self, base: Group) -> Steps[list[Group]]:
        """For a fault that needs more than half of a group: drop each quarter in turn."""
        step = max(1, len(base) // 4)
        size = len(base) - step
        failed: list[Group] = []
        if size >= SMALLEST:
            for start in range(0, len(base), step):
                window = [(base[start:] + base[:start])[:size]]
                failed += self._sort(window, (yield window))
                if failed and any(len(group) >= size for group in self._good):
                    break
        return failed[:1]

    def _sort(self, groups: Sequence[Group], answers: Sequence[Answer]) -> list[Group]:
        """Keep the good groups, and return the bad."""
        results = list(zip(groups, answers, strict=True))
        self._good += [group for group, good in results if good]
        return [group for group, good in results if good is not None and not good]

    def _find_padding(self, bad: Sequence[Group]) -> None:
        self._size = min(map(len, bad))
        proven = {item for group in self._good if len(group) >= self._size for item in group}
        self._padding = [item for item in self._items if item in proven]

    @property
    def _width(self) -> int:
        """How many padded groups fit in a round."""
        return len(self._padding) // self._size

    def _padded(self, subsets: Sequence[Group]) -> Steps[list[Answer]]:
        answers: list[Answer] = []
        for start in range(0, len(subsets), self._width):
            batch = subsets[start : start + self._width]
            busy = {item for subset in batch for item in subset}
            spare = [item for item in self._padding if item not in busy]
            self._random.shuffle(spare)
            answers += yield [
                subset + tuple(spare.pop() for _ in range(self._size - len(subset)))
                for subset in batch
            ]
        return answers

    def _narrow(self, bad: Sequence[Group]) -> Steps[list[str]]:
        """Depth first, so that some are found even if the rounds run out."""
        found: list[str] = []
        waiting: list[Group] = []
        rounds_left = 3 * len(self._items).bit_length()
        while True:
            found += [group[0] for group in bad if len(group) == 1]
            ways = max(2, self._width // max(len(bad), 1))
            waiting[:0] = [part for group in bad if len(group) > 1 for part in _split(group, ways)]
            if not waiting or not rounds_left:
                return found
            rounds_left -= 1
            batch, waiting = waiting[: self._width], waiting[self._width :]
            results = list(zip(batch, (yield from self._padded(batch)), strict=True))
            bad = [group for group, good in results if good is not None and not good]
            waiting += [group for group, good in results if good is None]

    def _confirm(self, candidates: list[str]) -> Steps[list[str]]:
        """Each must fail among fresh padding every time, while a stand-in passes."""
        standing = candidates[: max(self._width, _CONFIRM_AT_LEAST)]
        for _ in range(_CONFIRMATIONS):
            answers = yield from self._padded([(item,) for item in standing])
            results = zip(standing, answers, strict=True)
            standing = [item for item, good in results if good is not None and not good]
            stand_ins = dict.fromkeys(self._stand_in(item, standing) for item in standing)
            if not all((yield from self._padded([(item,) for item in stand_ins]))):
                return []
        return standing

    def _stand_in(self, item: str, suspects: Sequence[str]) -> str:
        """From the same leaf if possible, so that a leaf's fault is not laid on one item."""
        leaf = self._leaf_of.get(item)
        mates = [
            other
            for other in (*self._padding, *self._items)
            if self._leaf_of.get(other) == leaf and other != item
        ]
        return next(
            (other for other in mates if other not in suspects), (mates or self._padding)[0]
        )


def _split(group: Group, ways: int) -> list[Group]:
    ways = min(ways, len(group))
    return [group[len(group) * i // ways : len(group) * (i + 1) // ways] for i in range(ways)]
