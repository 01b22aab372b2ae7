"""Finds guilty parts by testing subsets in parallel rounds. The caller does the measuring."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from pytest_burnin.diagnosis.isolation.bisection import SMALLEST, Bisection, Steps
from pytest_burnin.diagnosis.isolation.pair_blame import FEW, PairBlame
from pytest_burnin.diagnosis.isolation.pairs import (
    UNKNOWN_LEAF,
    Answer,
    Group,
    Isolation,
    PairRecord,
    Search,
    covering_rounds,
)

_LOOK_AT = 48  # candidates for each partner, so that a round is planned in linear time


def next_pairs(blame: PairBlame) -> list[Group]:
    """Items that are not needed as partners are retested among themselves, since that is free."""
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
        return True  # to fail with a second partner too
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


__all__ = ["Group", "Isolation", "Search", "run_searches", "search_groups", "search_pairs"]


K = TypeVar("K")

MOST_PAIR_ROUNDS = 12
_PATIENCE = 6  # rounds, after which only real suspects delay a search that has found somebody
_MOST_UNMEASURED = 3
_LEAST_TO_GIVE_UP = 16  # pairs
_HOPELESS = 0.2  # with fewer good pairs than this, most items would be guilty
_ATTEMPTS = 2


def search_pairs(
    items: Sequence[str], leaf_of: Mapping[str, str], *, screening: bool = False
) -> Search:
    """With `screening`, nothing is known to be wrong, and one good pair clears both its items."""
    record = PairRecord(items, leaf_of)
    opening = covering_rounds(record.items, leaf_of)
    if not opening:
        return _conclude(record.items, 0)
    for covering in opening if screening else opening[:1]:
        pairs: list[Group] = list(covering)
        record.add(pairs, (yield pairs))
    while not _fails_everywhere(record):
        blame = PairBlame(record, screening)
        if _is_settled(blame, screening) or not (pairs := next_pairs(blame)):
            # A leaf that is doubted and not named would otherwise pass unremarked.
            unsure = blame.leaves.doubted - (blame.leaves.named - {UNKNOWN_LEAF})
            cleared = {item for item in blame.cleared if record.leaf[item] not in unsure}
            leaves = blame.leaves.named - {UNKNOWN_LEAF}
            return _conclude(record.items, record.rounds, blame.guilty, cleared, leaves)
        record.add(pairs, (yield pairs))
    return _conclude(record.items, record.rounds)


def search_groups(items: Sequence[str], leaf_of: Mapping[str, str]) -> Search:
    """For when a collective over all the items was slow, wrong or hung."""
    paired = yield from search_pairs(items, leaf_of)
    too_few = len(paired.cleared) < max(SMALLEST, len(paired.unexplained))
    if paired.guilty or paired.leaves or too_few:
        return paired
    steps, rounds = _search_large_groups(paired.cleared, leaf_of), paired.rounds
    try:
        groups = next(steps)
        while True:
            rounds += 1
            groups = steps.send((yield groups))
    except StopIteration as end:
        guilty, cleared = end.value
    return _conclude(list(dict.fromkeys(items)), rounds, set(guilty), set(cleared))


def run_searches(
    searches: Mapping[K, Search],
    measure: Callable[[dict[K, list[Group]]], dict[K, list[Answer]]],
) -> dict[K, Isolation]:
    """Drive several searches in step, so that one round of measuring serves them all."""
    asked: dict[K, list[Group]] = {}
    found: dict[K, Isolation] = {}

    def advance(key: K, answers: list[Answer] | None) -> None:
        try:
            asked[key] = next(searches[key]) if answers is None else searches[key].send(answers)
        except StopIteration as end:
            asked.pop(key, None)
            found[key] = end.value

    for key in searches:
        advance(key, None)
    while asked:
        answers = measure(dict(asked))
        for key in list(asked):
            advance(key, answers[key])
    return {key: found[key] for key in searches}


def _fails_everywhere(record: PairRecord) -> bool:
    """Nearly every pair is bad, within leaves as well as across them."""
    measured = record.within + record.across
    good = sum(good for _, _, good in measured)
    if record.rounds < 2 or not measured or good >= _HOPELESS * len(measured):
        return False
    tried = len({frozenset(result[:2]) for result in measured})
    if not good and tried == math.comb(len(record.items), 2):
        return True
    good_within = sum(good for _, _, good in record.within)
    hopeless_within = good_within <= _HOPELESS * len(record.within)
    return record.rounds > 2 and tried >= _LEAST_TO_GIVE_UP and hopeless_within


def _is_settled(blame: PairBlame, screening: bool) -> bool:
    record, leaves = blame.record, blame.leaves
    if record.rounds >= MOST_PAIR_ROUNDS:
        return True
    still_open = [
        item
        for item in record.items
        if item not in blame.cleared
        and not blame.is_condemned(item)
        and record.unmeasured[item]
        < _MOST_UNMEASURED + record.passes[item] + len(blame.strikes(item))
    ]
    if blame.guilty and not screening and record.rounds >= _PATIENCE:
        still_open = [
            item for item in still_open if blame.lead(item) < 0 or not record.passes[item]
        ]
    return not still_open and leaves.doubted == leaves.named


def _search_large_groups(
    items: list[str], leaf_of: Mapping[str, str]
) -> Steps[tuple[list[str], list[str]]]:
    """The guilty and the cleared. Nobody is cleared until the rest work as one group."""
    guilty: list[str] = []
    together = yield from _work_together(items)
    for attempt in range(_ATTEMPTS):
        if together is None or together:
            break
        if found := (yield from Bisection(items, leaf_of, attempt).run()):
            guilty += found
            items = [item for item in items if item not in found]
            together = yield from _work_together(items)
    return guilty, items if together else []


def _work_together(items: Sequence[str]) -> Steps[Answer]:
    """A pass clears every one of them, so many are asked for it twice."""
    owed = 1 if len(items) <= FEW else 2
    for _ in range(owed + 1):
        (good,) = yield [tuple(items)]
        if good is not None and not good:
            return False
        owed -= bool(good)
        if not owed:
            return True
    return None


def _conclude(
    items: Sequence[str],
    rounds: int,
    guilty: Collection[str] = (),
    cleared: Collection[str] = (),
    leaves: Collection[str] = (),
) -> Isolation:
    return Isolation(
        guilty=[item for item in items if item in guilty],
        leaves=sorted(leaves),
        cleared=[item for item in items if item in cleared],
        unexplained=[item for item in items if item not in guilty and item not in cleared],
        rounds=rounds,
    )
