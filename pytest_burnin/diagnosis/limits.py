"""Judges one value against a gate's limit and against its peers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.wording import number, number_apart_from, spelled
from pytest_burnin.results.records import Limit


class Miss(NamedTuple):
    against_peers: bool
    sentence: str


def describe_limit(limit: Limit) -> str:
    clauses = []
    if limit.min is not None:
        clauses.append(f"at least {number(limit.min, 12)}")
    if limit.max is not None:
        clauses.append(f"at most {number(limit.max, 12)}")
    if limit.below_peers is not None:
        clauses.append(f"at most {number(limit.below_peers, 12)}% below its peers")
    return " and ".join(clauses)


def can_judge(limit: Limit, peers: Sequence[float]) -> bool:
    return limit.min is not None or limit.max is not None or bool(peers)


def judge(value: float, peers: Sequence[float], limit: Limit, unit: str, what: str) -> Miss | None:
    """`peers` are the values of the other parts of the same model."""
    others = _describe_peers(peers, unit)
    for bound, broken in (
        (Limit(min=limit.min), limit.min is not None and value < limit.min),
        (Limit(max=limit.max), limit.max is not None and value > limit.max),
    ):
        if broken:
            shown = number_apart_from(value, bound.min or bound.max or 0)
            return Miss(False, f"{shown} {unit} {what}, gate is {describe_limit(bound)}{others}")
    if limit.below_peers is not None and peers and (median := statistics.median(peers)) > 0:
        shortfall = 100 * (median - value) / median
        if shortfall > limit.below_peers:
            return Miss(
                True,
                f"{number(value)} {unit} {what}, "
                f"{number_apart_from(shortfall, limit.below_peers)}% below its peers, "
                f"gate is at most {number(limit.below_peers, 12)}%{others}",
            )
    return None


def _describe_peers(peers: Sequence[float], unit: str) -> str:
    if not peers:
        return ""
    verb = "ran" if unit.endswith("/s") else "had"
    low, high = number(min(peers)), number(max(peers))
    return f"; the other {spelled(len(peers))} {verb} {low if low == high else f'{low} to {high}'}"
