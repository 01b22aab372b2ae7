"""Figures from readings that were polled during a load. Times are on the head's clock."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pytest_burnin.results.numbers import brief_duration

Series = Sequence[tuple[float, float]]  # (time, value), in order


class Timetable(NamedTuple):
    began: float  # the last GPU joined the hold
    held_until: float  # the first left it
    ended: float

    @property
    def longest_gap(self) -> float:
        """A healthy BMC can take many seconds to answer."""
        return min(60.0, max(10.0, (self.held_until - self.began) / 2))

    def shortfall(self, times: Sequence[float]) -> str | None:
        """Why readings at these times do not cover the load."""
        if not any(self.began <= at <= self.held_until for at in times):
            return "there was no reading while the load was held"
        edges = [self.began, *(at for at in times if self.began < at < self.ended), self.ended]
        gap = max(later - earlier for earlier, later in pairwise(edges))
        if gap > self.longest_gap:
            return f"there was no reading for {brief_duration(gap)} of the load"
        return None


def added_up(meters: Sequence[Series], within: float) -> list[tuple[float, float]]:
    """At each moment of the sparsest meter at which every other has a reading close by."""
    total = []
    for at, _ in min(meters, key=len, default=()):
        near = [_nearest(series, at) for series in meters]
        if all(abs(when - at) <= within for when, _ in near):
            total.append((at, sum(value for _, value in near)))
    return total


def _nearest(series: Series, at: float) -> tuple[float, float]:
    place = bisect_left(series, (at,))
    return min(series[max(0, place - 1) : place + 1], key=lambda point: abs(point[0] - at))
