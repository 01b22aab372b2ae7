"""Asks whether the servers that share a failure also share a pallet, a lot or a firmware."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pytest_burnin.results.numbers import counted, number
from pytest_burnin.spec.layer import TYPE_NAMES

# Shared among all the comparisons of one look. A campaign takes hundreds of looks, and with 0.005
# they open a hold by chance in over 2% of those in which many servers fail.
ALPHA = 0.002
_WORTH_WATCHING = 0.05  # for one comparison alone
_WATCHED_BY_CHANCE = 0.25  # at most, of a signature's cohorts, however many there are
_LEAST_TO_WATCH = 2
_PALLET_IS_LIKELIER = 100  # than one of its racks, in which most of its failures happen to stand
_EXPLAINS_ITSELF = "firmware.mismatch."  # it is bound to cluster in the odd version

Label = tuple[str, str]  # an attribute and its value


def log_ways(whole: int, part: int) -> float:
    """The logarithm of `math.comb`, which would be slow for a fleet."""
    return math.lgamma(whole + 1) - math.lgamma(part + 1) - math.lgamma(whole - part + 1)


def family_of(signature: str) -> str:
    """One slow GPU is slow in every number type."""
    return ".".join("*" if word in TYPE_NAMES else word for word in signature.split("."))


@functools.lru_cache(maxsize=2**16)  # racks are of one size, so a look asks the same many times
def chance_of(inside: int, size: int, failed: int, servers: int) -> float:
    """One-sided Fisher test: that `inside` or more of the `failed` fall among `size` servers."""

    every_way, total = log_ways(servers, failed), 0.0
    for k in range(max(inside, failed - (servers - size)), min(size, failed) + 1):
        term = math.exp(log_ways(size, k) + log_ways(servers - size, failed - k) - every_way)
        if total and total + term == total:  # past the peak, the terms only shrink
            break
        total += term
    return min(1.0, total)


@dataclass(frozen=True)
class Pattern:
    signature: str
    labels: tuple[Label, ...]  # several, if they name the same servers
    failed: tuple[str, ...]  # of the cohort
    size: int
    failed_elsewhere: int
    elsewhere: int
    chance: float
    threshold: float
    basis: Literal["chance", "count", "watch"] = "watch"

    @property
    def sentence(self) -> str:
        (attribute, value), *others = self.labels
        said = (
            f"{len(self.failed):,} of the {counted(self.size, 'server')} with {attribute} {value} "
            f"failed with {self.signature}, against {self.failed_elsewhere:,} of the other "
            f"{self.elsewhere:,}. "
        )
        if self.basis == "count":
            said += "The profile's campaign.hold_at counts that as a hold."
        else:
            said += f"Chance alone does that with p = {number(self.chance, 2)}, "
            said += f"and a hold takes less than {number(self.threshold, 2)}."
        if others:
            same = " and ".join(f"{name} {its}" for name, its in others)
            said += f" The same servers have {same}, so the cause cannot be told apart."
        return said


def patterns(
    servers: Mapping[str, Mapping[str, str]],
    failed: Mapping[str, Collection[str]],
    hold_at: Mapping[str, int],
    other_signatures: int = 0,
) -> list[Pattern]:
    """`servers` have a verdict, and are given with their attributes. `failed` is by signature.

    `other_signatures` are tested in the same look, among the servers of other levels.
    """
    families: dict[str, set[str]] = defaultdict(set)
    for signature, hosts in failed.items():
        if not signature.startswith(_EXPLAINS_ITSELF) and (judged := servers.keys() & hosts):
            families[family_of(signature)] |= judged
    if max(map(len, families.values()), default=0) < min([_LEAST_TO_WATCH, *hold_at.values()]):
        return []
    cohorts = _cohorts(servers, hold_at)
    comparable = max(1, sum(1 < len(hosts) < len(servers) for hosts in cohorts))
    threshold = ALPHA / ((len(families) + other_signatures) * comparable)
    notable = min(_WORTH_WATCHING, _WATCHED_BY_CHANCE / comparable)
    found: list[Pattern] = []
    for signature, hosts in sorted(families.items()):
        found += _of_one_signature(
            signature, hosts, cohorts, len(servers), threshold, notable, hold_at
        )
    return sorted(found, key=lambda each: (each.basis == "watch", each.chance))


def _cohorts(
    servers: Mapping[str, Mapping[str, str]], counted_alone: Container[str]
) -> dict[frozenset[str], list[Label]]:
    """What only one server has, such as its serial, makes no cohort unless a rule counts it."""
    having: dict[Label, list[str]] = defaultdict(list)
    for host, attributes in servers.items():
        for label in attributes.items():
            having[label].append(host)
    shared = (k for k, v in having.items() if (len(v) > 1 or k[0] in counted_alone) and k[1])
    cohorts: dict[frozenset[str], list[Label]] = defaultdict(list)
    # Where it was built is a likelier cause than where it stands.
    for label in sorted(shared, key=lambda label: (label[0] != "pallet", label[0] == "rack")):
        cohorts[frozenset(having[label])].append(label)
    return cohorts


def _of_one_signature(
    signature: str,
    failed: set[str],
    cohorts: Mapping[frozenset[str], list[Label]],
    servers: int,
    threshold: float,
    notable: float,
    hold_at: Mapping[str, int],
) -> Iterator[Pattern]:
    """The strongest cohort first. It explains its failures, so the racks within it add nothing."""

    def describe(hosts: frozenset[str]) -> Pattern:
        inside = sorted(failed & hosts)
        chance = chance_of(len(inside), len(hosts), len(failed), servers)
        others = (len(failed) - len(inside), servers - len(hosts))
        labels = tuple(cohorts[hosts])
        return Pattern(signature, labels, tuple(inside), len(hosts), *others, chance, threshold)

    explained: set[str] = set()
    rest = set(failed)

    def chance_of_the_rest(hosts: frozenset[str]) -> float:
        size = len(hosts) - len(hosts & explained)
        return chance_of(len(hosts & rest), size, len(rest), servers - len(explained))

    touched = [hosts for hosts in cohorts if not hosts.isdisjoint(failed)]
    weaker = None
    while left := [hosts for hosts in touched if len(hosts & rest) >= _LEAST_TO_WATCH]:
        best = min(left, key=chance_of_the_rest)
        if (chance := chance_of_the_rest(best)) >= threshold:
            weaker = best if chance < notable else None
            break
        pallets = (h for h in left if cohorts[h][0][0] == "pallet")
        nearly = min(threshold, _PALLET_IS_LIKELIER * chance)
        best = next(
            (h for h in pallets if failed & best <= h and chance_of_the_rest(h) < nearly), best
        )
        touched.remove(best)
        explained |= best
        rest -= best
        yield replace(describe(best), basis="chance")
    for hosts in touched if hold_at else filter(None, [weaker]):
        counts = [a for a in cohorts[hosts] if len(failed & hosts) >= hold_at.get(a[0], math.inf)]
        if counts and not failed & hosts <= explained:
            labels = tuple(dict.fromkeys([*counts, *cohorts[hosts]]))
            yield replace(describe(hosts), basis="count", labels=labels)
        elif hosts == weaker:
            yield describe(hosts)
