"""Finds the failures of pairs that a leaf switch or its uplinks explain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.isolation.pair_record import PairRecord

_LEAST_NOISE = 0.02  # never assume that measurements are better than this
_DOUBT = 1e-3  # the chance that noise alone did it, under which a leaf is looked into
_PROOF = 1e-4  # and under which it is named; shared among all the leaves
LEAST_FOR_A_SWITCH = 3  # two items that fail together may simply both be bad
_STRAYS = 0.1  # the share of a dead leaf's items that may seem to work


class LeafBlame(NamedTuple):
    named: set[str]
    doubted: set[str]  # failures across these are no item's fault; includes `named`
    silent: set[str]  # nothing on these works so far, so their items cannot be told apart


class _Crossing(NamedTuple):
    item: str
    far_leaf: str
    good: bool


def blame_leaves(record: PairRecord) -> LeafBlame:
    silent = {leaf for leaf in record.members if _is_silent(record, leaf)}
    dead = {leaf for leaf in silent if _is_dead(record, leaf, silent)}
    chances = _uplink_chances(record, dead)
    named = {leaf for leaf, chance in chances.items() if chance < _PROOF / len(record.members)}
    return LeafBlame(named | dead, set(chances) | dead, silent)


def _works(record: PairRecord, item: str) -> bool:
    against = sum(record.passes[other] > 0 for other in record.failures(item))
    return record.passes_within[item] > 1 or record.passes[item] > against


def _is_silent(record: PairRecord, leaf: str) -> bool:
    members = record.members[leaf]
    working = sum(_works(record, item) for item in members)
    return len(members) >= LEAST_FOR_A_SWITCH and working <= _STRAYS * len(members)


def _is_dead(record: PairRecord, leaf: str, silent: set[str]) -> bool:
    """Its items fail among themselves, and with items of other leaves that do work."""
    members = record.members[leaf]
    failing = [item for item in members if record.failures_within(item)]
    pairs = {frozenset((item, other)) for item in failing for other in record.failures_within(item)}
    witnessed = sum(
        any(
            record.leaf[other] not in silent and record.passes[other]
            for other in record.failures(item)
        )
        for item in members
    )
    nearly_all = len(failing) >= (1 - _STRAYS) * len(members)
    return nearly_all and min(len(pairs), witnessed) >= LEAST_FOR_A_SWITCH


def _is_fit(record: PairRecord, item: str) -> bool:
    """It works by itself, so that a failure across leaves says something of the path."""
    against = sum(record.passes[other] > 0 for other in record.failures_within(item))
    if against or record.passes_within[item]:
        return record.passes_within[item] > against
    return record.passes[item] > 0


def _uplink_chances(record: PairRecord, dead: set[str]) -> dict[str, float]:
    """The doubted leaves, each with the chance that its failures are noise."""
    unfit = {item for item in record.failed_with if not _is_fit(record, item)}
    crossings: dict[str, list[_Crossing]] = {
        leaf: [] for leaf, members in record.members.items() if len(members) > 1
    }
    for one, other, good in record.across:
        if one not in unfit and other not in unfit:
            for item, partner in ((one, other), (other, one)):
                if record.leaf[item] in crossings:
                    crossings[record.leaf[item]].append(_Crossing(item, record.leaf[partner], good))
    noise = min(max(_LEAST_NOISE, 1.5 * record.noise), 0.99)
    alone = {leaf: _chance(seen, noise) for leaf, seen in crossings.items() if leaf not in dead}
    suspects = sorted((leaf for leaf in alone if alone[leaf] < _DOUBT), key=alone.__getitem__)
    # A bad pair has two ends. The worst leaf takes its pairs, and the next is judged without them.
    chances: dict[str, float] = {}
    for leaf in suspects:
        taken = dead | set(chances)
        rest = [seen for seen in crossings[leaf] if seen.far_leaf not in taken]
        if (chance := _chance(rest, noise)) < _DOUBT:
            chances[leaf] = chance
    # Nothing speaks for a leaf whose every way out fails, as with two leaves or a bad spine.
    taken = dead | set(chances)
    for leaf in suspects:
        others = set(record.members) - taken - {leaf}
        if chances and (not others or leaf not in record.crossed):
            chances[leaf] = min(alone[leaf], chances.get(leaf, 1.0))
    return chances


def _chance(crossings: Sequence[_Crossing], noise: float) -> float:
    """Of so many failures or more by noise alone. One item's failures say nothing of its leaf."""
    failed = [seen.item for seen in crossings if not seen.good]
    total, count = len(crossings), len(failed)
    if len(set(failed)) < 2 or count <= noise * total:
        return 1.0
    return sum(
        math.exp(
            math.lgamma(total + 1)
            - math.lgamma(bad + 1)
            - math.lgamma(total - bad + 1)
            + bad * math.log(noise)
            + (total - bad) * math.log1p(-noise)
        )
        for bad in range(count, total + 1)
    )
