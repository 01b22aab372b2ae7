"""How well, and in how many rounds, isolation names the guilty on a modelled fabric.

The fabric has 1,024 servers, 32 to a leaf. Each measurement is wrong with the same chance each
way, independently of the others. Every round that a search asks for is counted.
"""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.isolation.pairs import MOST_COVERING_ROUNDS, covering_rounds
from pytest_burnin.diagnosis.isolation.rounds import (
    Group,
    Isolation,
    run_searches,
    search_groups,
    search_pairs,
)

TARGET_SHARE = 0.99
TARGET_ROUNDS = 6
PER_LEAF = 32


def fabric(servers: int, per_leaf: int = PER_LEAF) -> dict[str, str]:
    return {f"gpu{number:04}": f"leaf{number // per_leaf:02}" for number in range(servers)}


LEAF_OF = fabric(1024)
SERVERS = list(LEAF_OF)


class Fault(NamedTuple):
    spoils: Callable[[Group], bool]
    servers: frozenset[str] = frozenset()
    leaves: frozenset[str] = frozenset()


class Trial(NamedTuple):
    fault: Fault
    found: Isolation
    rounds: int

    @property
    def exact(self) -> bool:
        named = set(self.found.guilty), set(self.found.leaves)
        return named == (self.fault.servers, self.fault.leaves)


Facility = Callable[[random.Random], Fault]


def bad_servers(count: int, least_group: int = 2) -> Facility:
    def plant(rng: random.Random) -> Fault:
        bad = frozenset(rng.sample(SERVERS, count))
        return Fault(lambda group: len(group) >= least_group and not bad.isdisjoint(group), bad)

    return plant


def dead_leaf(rng: random.Random) -> Fault:
    leaf = LEAF_OF[rng.choice(SERVERS)]
    return Fault(lambda group: leaf in map(LEAF_OF.get, group), leaves=frozenset([leaf]))


def bad_uplinks(share: float) -> Facility:
    """Routes are fixed: the same pairs always take a bad uplink."""

    def plant(rng: random.Random) -> Fault:
        leaf, routing = LEAF_OF[rng.choice(SERVERS)], rng.random()

        def spoils(group: Group) -> bool:
            return any(
                (LEAF_OF[one] == leaf) != (LEAF_OF[other] == leaf)
                and random.Random(f"{routing}{sorted((one, other))}").random() < share
                for one, other in zip(group, group[1:] + group[:1], strict=True)
            )

        return Fault(spoils, leaves=frozenset([leaf]))

    return plant


def trial(plant: Facility, seed: str, noise: float, screening: bool) -> Trial:
    rng = random.Random(seed)
    fault, rounds = plant(rng), 0

    def measure(asked: dict[int, list[Group]]) -> dict[int, list[bool | None]]:
        nonlocal rounds
        rounds += 1
        return {0: [fault.spoils(group) == (rng.random() < noise) for group in asked[0]]}

    if screening:
        search = search_pairs(SERVERS, LEAF_OF, screening=True)
    else:
        search = search_groups(SERVERS, LEAF_OF)
    found = run_searches({0: search}, measure)[0]
    return Trial(fault, found, rounds)


def describe(name: str, trials: Sequence[Trial]) -> None:
    wrong = [
        len(set(one.found.guilty) - one.fault.servers)
        + len(set(one.found.leaves) - one.fault.leaves)
        for one in trials
    ]
    shares = [
        statistics.mean(one.exact for one in trials),
        statistics.mean(not one.exact and bool(one.found.unexplained) for one in trials),
        statistics.mean(not one.fault.servers.isdisjoint(one.found.cleared) for one in trials),
        statistics.mean(map(bool, wrong)),
    ]
    rounds = [one.rounds for one in trials]
    cells = "".join(f"{share:14.1%}" for share in shares)
    print(f"{name:34}{len(trials):7}{cells}{statistics.median(rounds):8g} /{max(rounds):3}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="other faults get a tenth")
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def run(name: str, plant: Facility, count: int, screening: bool = False) -> list[Trial]:
        seeds = [f"{args.seed} {name} {number}" for number in range(max(count, 1))]
        trials = [trial(plant, seed, args.noise, screening) for seed in seeds]
        describe(name, trials)
        return trials

    covering = {n: len(covering_rounds(list(fabric(n)), fabric(n))) for n in (8, 64, 1024, 1025)}
    print("covering rounds: " + ", ".join(f"{r} for {n} servers" for n, r in covering.items()))
    heads = "".join(f"{h:>14}" for h in ("exact", "not isolated", "bad cleared", "wrong blame"))
    print(f"{'fault':34}{'trials':>7}{heads}  rounds: median / most")
    ten = run("ten bad servers", bad_servers(10), args.trials)
    fewer = args.trials // 10
    run("one, only in groups of 64 or more", bad_servers(1, 64), fewer)
    run("three, only in such groups", bad_servers(3, 64), fewer)
    run("a dead leaf", dead_leaf, fewer)
    for share in (1, 0.5, 0.25):
        run(f"{share:.0%} of a leaf's uplinks", bad_uplinks(share), fewer)
    run("screening, healthy", bad_servers(0), fewer, screening=True)
    run("screening, ten bad servers", bad_servers(10), fewer, screening=True)
    share = statistics.mean(one.exact and one.rounds <= TARGET_ROUNDS for one in ten)
    met = share >= TARGET_SHARE and max(covering.values()) <= MOST_COVERING_ROUNDS
    print(f"ten bad servers and no others named in {TARGET_ROUNDS} rounds or fewer: {share:.1%}")
    print(f"target {TARGET_SHARE:.0%}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
