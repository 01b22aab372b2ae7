"""Compares like parts of different servers. Medians and majorities, so that the odd ones out do
not move the standard."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

LEAST_FOR_A_MEDIAN = 3  # of two that differ, either could be the odd one
LEAST_FOR_A_VOTE = 2
UNCOMPARED = "too few like servers have been measured to compare it with"


class Norm(NamedTuple):
    median: float
    servers: int


def norm_of(by_server: Mapping[str, Sequence[float]]) -> Norm | None:
    """Each server has one say."""
    if len(by_server) < LEAST_FOR_A_MEDIAN:
        return None
    return Norm(statistics.median(map(statistics.median, by_server.values())), len(by_server))


def norm_of_all(by_server: Mapping[str, Sequence[float]]) -> Norm | None:
    """For a part that has missed its own gate, which says which of two servers is the odd one."""
    if len(by_server) < LEAST_FOR_A_VOTE:
        return None
    return Norm(statistics.median_high(map(statistics.median, by_server.values())), len(by_server))


class Usual(NamedTuple):
    amount: float
    having: int  # the servers that have about as much, or more
    servers: int
    places: frozenset[str]  # where most of those with just that amount have their parts


def stock_of(digest: str) -> tuple[float, frozenset[str]]:
    """A host's ballot is an amount, followed by the places of the parts if they are known."""
    amount, *places = digest.split()
    return float(amount), frozenset(places)


def usual_of(digests: Sequence[str]) -> Usual | None:
    """The most that half of the servers have. Parts go missing more often than they are added."""
    if len(digests) < LEAST_FOR_A_VOTE:
        return None
    stocks = list(map(stock_of, digests))
    amount = statistics.median_high(each for each, _ in stocks)
    places = statistics.mode(its for each, its in stocks if each == amount)
    return Usual(amount, sum(each >= 0.99 * amount for each, _ in stocks), len(stocks), places)


class Majority(NamedTuple):
    digest: str | None  # None: no digest has more than half of the servers
    votes: int
    servers: int


def majority_of(by_server: Mapping[str, Sequence[str]]) -> Majority | None:
    """Each server has one vote, since its GPUs share a batch, a driver and a power supply."""
    if len(by_server) < LEAST_FOR_A_VOTE:
        return None
    votes = Counter(Counter(digests).most_common(1)[0][0] for digests in by_server.values())
    digest, count = votes.most_common(1)[0]
    return Majority(digest if 2 * count > len(by_server) else None, count, len(by_server))
