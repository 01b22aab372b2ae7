"""Judges one value against a gate's limit and against its peers."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_burnin.results.common_cause import FLEET_SPEED
from pytest_burnin.results.numbers import number, number_apart_from, spelled, with_unit
from pytest_burnin.results.records import Limit
from pytest_burnin.spec.profile import Profile


class Miss(NamedTuple):
    against_peers: bool
    sentence: str
    provisional: bool
    is_shared: bool = False  # by its neighbours, so the cause may be the hall's


_CLAUSES = {"min": "at least {}", "max": "at most {}", "below_peers": "at most {}% below its peers"}


def clauses(limit: Limit) -> dict[str, str]:
    values = {key: getattr(limit, key) for key in _CLAUSES}
    return {k: _CLAUSES[k].format(number(v, 12)) for k, v in values.items() if v is not None}


def describe_limit(limit: Limit) -> str:
    return " and ".join(
        f"{clause} (provisional)" if key in limit.provisional else clause
        for key, clause in clauses(limit).items()
    )


def can_judge(limit: Limit, peers: Sequence[float]) -> bool:
    return limit.min is not None or limit.max is not None or bool(peers)


def sustained_gate(name: str) -> str:
    """The gate of the sustained speed, for that of a worst window. Any other is its own."""
    return name.replace(".worst_tflops.", ".tflops.")


def slow_below(profile: Profile, name: str, sustained: Sequence[float] = ()) -> float | None:
    """The speed under which the `fleet.*` gates tell a slow server from a slow hall.

    A worst window goes with its server's `sustained` speeds, if those miss their floor.
    """
    steady = sustained_gate(name)
    own, among, whole = map(profile.gates.get, (steady, f"fleet.{steady}", FLEET_SPEED))
    if not (own and own.healthy and among and whole and whole.max is not None):
        return None
    if not all(gate.is_judged for gate in (own, among, whole)):
        return None
    speed = own.healthy * (1 - whole.max / 100)
    is_slow = bool(sustained) and statistics.median(sustained) < min(speed, own.min or 0)
    return speed if name == steady or is_slow else None


def judge(
    value: float,
    peers: Sequence[float],
    limit: Limit,
    unit: str,
    what: str,
    slow: float | None = None,
) -> Miss | None:
    """`peers` are the values of the other parts of the same model. A firm limit speaks first.

    `slow` is from `slow_below`.
    """
    misses = _misses(value, peers, limit, unit, what)
    miss = min(misses, key=lambda miss: miss.provisional, default=None)
    if not miss or miss.against_peers or slow is None or value >= slow:
        return miss
    sound = [each for each in peers if each >= slow]
    beside = _misses(value, sound or peers, limit, unit, what)
    return miss._replace(is_shared=not any(each.against_peers for each in beside))


def _misses(
    value: float, peers: Sequence[float], limit: Limit, unit: str, what: str
) -> Iterator[Miss]:
    others = _describe_peers(peers, unit)
    what = "" if what in re.split(r"[/ ]", unit) else f" {what}"  # not "8111 tokens/s tokens"
    for key, broken in (
        ("min", limit.min is not None and value < limit.min),
        ("max", limit.max is not None and value > limit.max),
    ):
        if broken:
            shown = number_apart_from(value, getattr(limit, key))
            sentence = f"{with_unit(shown, unit)}{what}, gate is {clauses(limit)[key]}{others}"
            yield Miss(False, sentence, key in limit.provisional)
    if limit.below_peers is not None and peers and (median := statistics.median(peers)) > 0:
        shortfall = 100 * (median - value) / median
        if shortfall > limit.below_peers:
            yield Miss(
                True,
                f"{with_unit(number(value), unit)}{what}, "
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
