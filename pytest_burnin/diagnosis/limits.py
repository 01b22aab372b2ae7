"""Judges one value against a gate's limit and against its peers."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.wording import number, number_apart_from, spelled, with_unit
from pytest_burnin.results.records import Limit


class Miss(NamedTuple):
    against_peers: bool
    sentence: str
    provisional: bool


_CLAUSES = {"min": "at least {}", "max": "at most {}", "below_peers": "at most {}% below its peers"}


def clauses(limit: Limit) -> dict[str, str]:
    values = {key: getattr(limit, key) for key in _CLAUSES}
    return {k: _CLAUSES[k].format(number(v, 12)) for k, v in values.items() if v is not None}


def describe_limit(limit: Limit) -> str:
    return " and ".join(
        clause + " (provisional)" * (key in limit.provisional)
        for key, clause in clauses(limit).items()
    )


def can_judge(limit: Limit, peers: Sequence[float]) -> bool:
    return limit.min is not None or limit.max is not None or bool(peers)


def judge(value: float, peers: Sequence[float], limit: Limit, unit: str, what: str) -> Miss | None:
    """`peers` are the values of the other parts of the same model. A firm limit speaks first."""
    misses = _misses(value, peers, limit, unit, what)
    return min(misses, key=lambda miss: miss.provisional, default=None)


def _misses(
    value: float, peers: Sequence[float], limit: Limit, unit: str, what: str
) -> Iterator[Miss]:
    others = _describe_peers(peers, unit)
    for key, broken in (
        ("min", limit.min is not None and value < limit.min),
        ("max", limit.max is not None and value > limit.max),
    ):
        if broken:
            shown = number_apart_from(value, getattr(limit, key))
            sentence = f"{with_unit(shown, unit)} {what}, gate is {clauses(limit)[key]}{others}"
            yield Miss(False, sentence, key in limit.provisional)
    if limit.below_peers is not None and peers and (median := statistics.median(peers)) > 0:
        shortfall = 100 * (median - value) / median
        if shortfall > limit.below_peers:
            yield Miss(
                True,
                f"{with_unit(number(value), unit)} {what}, "
                f"{number_apart_from(shortfall, limit.below_peers)}% below its peers, "
                f"gate is at most {number(limit.below_peers, 12)}%{others}",
                "below_peers" in limit.provisional,
            )


def _describe_peers(peers: Sequence[float], unit: str) -> str:
    if not peers:
        return ""
    verb = "ran" if unit.endswith("/s") else "had"
    low, high = number(min(peers)), number(max(peers))
    return f"; the other {spelled(len(peers))} {verb} {low if low == high else f'{low} to {high}'}"
