"""Compares like parts of different servers by medians, which outliers do not move."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.measurements.vote import LEAST_FOR_A_VOTE

LEAST_FOR_A_MEDIAN = 3  # of two that differ, either could be the odd one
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
