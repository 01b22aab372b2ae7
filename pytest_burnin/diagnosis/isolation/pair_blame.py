"""Weighs the measurements of pairs: who is guilty, who is cleared, and who is still open.

A *strike* is a failure with a partner that works, on a path that works. With errors equally likely
each way, strikes less passes is an item's log-likelihood ratio, so the rules are margins on that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.hardware.cohorts import log_ways
from pytest_burnin.diagnosis.isolation.pairs import PairRecord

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
    failing_across = sum(
        any(
            record.leaf[other] not in silent and record.passes[other]
            for other in record.failures(item)
        )
        for item in members
    )
    nearly_all = len(failing) >= (1 - _STRAYS) * len(members)
    return nearly_all and min(len(pairs), failing_across) >= LEAST_FOR_A_SWITCH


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
    log_bad, log_good = math.log(noise), math.log1p(-noise)
    return sum(
        math.exp(log_ways(total, bad) + bad * log_bad + (total - bad) * log_good)
        for bad in range(count, total + 1)
    )


FEW = 8  # so few items give noise few chances, and have few pairs to a round
_USUAL_NOISE = 0.05
_FALSE_BLAME = 0.002  # the chance allowed in a whole search, when the noise is above the usual


class PairBlame:
    """Made afresh after each round, since a later pass changes what an earlier failure meant."""

    def __init__(self, record: PairRecord, screening: bool) -> None:
        self.record = record
        self.leaves = blame_leaves(record)
        self._screening = screening
        self._few = len(record.items) <= FEW
        self._unexplained = {
            item: [other for other in others if record.passes[other] and self._path(item, other)]
            for item, others in record.failed_with.items()
        }
        self._strikes = {
            item: [other for other in others if self._works_without(other, item)]
            for item, others in self._unexplained.items()
        }
        self.guilty = {item for item in self._strikes if self._is_guilty(item)}
        self.cleared = {item for item in record.items if self._is_cleared(item)}

    def is_condemned(self, item: str) -> bool:
        """Guilty, or lost with its leaf: there is no more to learn from it."""
        leaf = self.record.leaf[item]
        dead = leaf in self.leaves.named and leaf in self.leaves.silent
        return item in self.guilty or (dead and bool(self.record.failures_within(item)))

    def strikes(self, item: str) -> list[str]:
        return self._strikes.get(item, [])

    def strikes_within(self, item: str) -> int:
        leaf = self.record.leaf
        return sum(leaf[other] == leaf[item] for other in self.strikes(item))

    def lead(self, item: str) -> int:
        return self.record.passes[item] - len(self.strikes(item))

    def working_mates(self, item: str) -> int:
        mates = self.record.members[self.record.leaf[item]]
        return sum(other != item and self._works_without(other, item) for other in mates)

    def _works_without(self, partner: str, item: str) -> bool:
        """The partner works, leaving aside how it fared with this item."""
        against = sum(other != item for other in self._unexplained.get(partner, ()))
        return self.record.passes[partner] >= max(against, 1)

    def _path(self, item: str, other: str) -> bool:
        """Nothing between the two explains their failure."""
        record = self.record
        near, far = record.leaf[item], record.leaf[other]
        if near == far:
            return True
        if near in self.leaves.doubted or far in self.leaves.doubted:
            return False
        # With two leaves there is no third against which to prove the far one's uplinks.
        return far in record.crossed or len(record.members) == 2

    def _is_guilty(self, item: str) -> bool:
        record, strikes = self.record, self.strikes(item)
        if len(set(strikes)) < 2 or record.leaf[item] in self.leaves.silent:
            return False
        if not self._outweigh(len(strikes), record.passes[item]):
            return False
        mates = len(record.members[record.leaf[item]]) - 1
        if not mates or self.strikes_within(item) > record.passes_within[item]:
            return True
        # Both items of a leaf of two are bad: too few to blame the switch.
        both_fail = len(record.failures_within(item)) > 1 and not self.working_mates(item)
        return mates == 1 and both_fail

    def _outweigh(self, strikes: int, passes: int) -> bool:
        if self._few and not passes:
            return True
        noise = self.record.noise
        if noise <= _USUAL_NOISE or self._few:
            return strikes - passes >= 3 or strikes >= max(4, 2 * passes)
        if noise >= 0.5:
            return False
        margin = math.log(_FALSE_BLAME / len(self.record.items)) / math.log(noise / (1 - noise))
        return strikes - passes >= max(3, margin)

    def _is_cleared(self, item: str) -> bool:
        record = self.record
        if item not in record.failed_with and self._screening:
            return record.passes[item] > 0
        if not self.strikes(item):
            explained = self._few and bool(self.guilty)
            return record.passes[item] >= (1 if explained else 2)
        # Passes within a leaf do not make up for failures across leaves, nor the other way round.
        lead_within = record.passes_within[item] - self.strikes_within(item)
        return self.lead(item) >= 2 and 0 <= lead_within <= self.lead(item)
