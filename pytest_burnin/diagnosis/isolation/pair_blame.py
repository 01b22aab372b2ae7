"""Weighs the measurements of pairs: who is guilty, who is cleared, and who is still open.

A *strike* is a failure with a partner that works, on a path that works. With errors equally likely
each way, strikes less passes is an item's log-likelihood ratio, so the rules are margins on that.
"""

from __future__ import annotations

import math

from pytest_burnin.diagnosis.isolation.leaf_blame import blame_leaves
from pytest_burnin.diagnosis.isolation.pair_record import PairRecord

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
        self._charges = {
            item: [other for other in others if record.passes[other] and self._path(item, other)]
            for item, others in record.failed_with.items()
        }
        self._strikes = {
            item: [other for other in others if self._vouches(other, item)]
            for item, others in self._charges.items()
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
        return sum(other != item and self._vouches(other, item) for other in mates)

    def _vouches(self, partner: str, item: str) -> bool:
        """The partner works, leaving aside how it fared with this item."""
        against = sum(other != item for other in self._charges.get(partner, ()))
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
