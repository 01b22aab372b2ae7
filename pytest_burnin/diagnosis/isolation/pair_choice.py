"""Chooses the next round's pairs: open items get the partner that tells most."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable

from pytest_burnin.diagnosis.isolation.pair_blame import PairBlame
from pytest_burnin.diagnosis.isolation.search import Group

_LOOK_AT = 48  # candidates for each partner, so that a round is planned in linear time


def next_pairs(blame: PairBlame) -> list[Group]:
    """Those who are not needed as partners are retested among themselves, since that is free."""
    record = blame.record
    order = [item for item in record.items if not blame.is_condemned(item)]
    random.Random(record.rounds).shuffle(order)
    free = dict.fromkeys(order)
    free_on: dict[str, dict[str, None]] = {leaf: {} for leaf in record.members}
    for item in order:
        free_on[record.leaf[item]][item] = None
    urgent = {item for item in order if item not in blame.cleared and _is_urgent(blame, item)}
    order.sort(key=lambda item: (item not in urgent, item in blame.cleared, len(record.met[item])))

    def take(item: str) -> None:
        del free[item], free_on[record.leaf[item]][item]

    pairs: list[Group] = []
    for item in order:
        if item not in free:
            continue
        take(item)
        leaf = record.leaf[item]
        wanted: Iterable[str] = free_on[leaf]
        if _should_cross(blame, item, item in urgent):
            elsewhere = len(free) > len(free_on[leaf])
            wanted = (other for other in free if record.leaf[other] != leaf) if elsewhere else ()
        partner = _best(blame, item, wanted, urgent)
        if partner is None:
            partner = _best(blame, item, free, urgent)
        if partner is not None:
            take(partner)
            pairs.append((item, partner))
    return pairs


def _is_urgent(blame: PairBlame, item: str) -> bool:
    return bool(blame.strikes(item)) or not blame.record.passes[item]


def _should_cross(blame: PairBlame, item: str, urgent: bool) -> bool:
    record = blame.record
    in_turn = record.rounds % 2 == 0  # the first round crossed; a whole leaf takes turns together
    if not urgent:
        return in_turn
    if not record.passes_within[item] and not record.failures_within(item):
        return record.unmeasured[item] > 0 and in_turn
    mates = blame.working_mates(item)
    if not mates:
        return in_turn
    strikes, within = blame.strikes(item), blame.strikes_within(item)
    if within and mates == 1 and len(set(strikes)) < 2:
        return True  # for a second witness
    lead_within = record.passes_within[item] - within
    across = len(strikes) - within
    return blame.lead(item) < lead_within and across <= lead_within


def _best(blame: PairBlame, item: str, candidates: Iterable[str], urgent: set[str]) -> str | None:
    """A new partner that is known to work, or the nearest to that."""
    record = blame.record
    best, lowest = None, float("inf")
    for other in itertools.islice(candidates, _LOOK_AT):
        cost: float = record.met[item].count(other)
        if other in urgent:
            cost += 1.5 if record.met[other] else 0.5
        if item in urgent and record.leaf[other] != record.leaf[item]:
            cost += 2 * (record.leaf[other] in blame.leaves.doubted)
        if not cost:
            return other
        if cost < lowest:
            best, lowest = other, cost
    return best
