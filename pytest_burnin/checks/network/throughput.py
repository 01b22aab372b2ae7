"""Judges each port by the transfers between pairs of ports."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_burnin.checks.network.link_result import (
    NO_LINK,
    LinkResult,
    doubt,
    port_of,
    shared_if_alike,
)
from pytest_burnin.diagnosis.hardware.topology import Rail
from pytest_burnin.diagnosis.isolation.pairs import Answer, Isolation
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import at_most, counted, number, number_apart_from
from pytest_burnin.results.parts import Part

_MOST_NAMED = 6


class Route(NamedTuple):
    rail: str
    sender: str
    receiver: str

    @property
    def back(self) -> Route:
        return Route(self.rail, self.receiver, self.sender)


@dataclass(frozen=True)
class Transfer:
    route: Route
    gbit: float | None  # None if the transfer did not test the link
    remark: str = ""


def _few(words: Iterable[str]) -> str:
    return ", ".join(at_most(_MOST_NAMED, list(words)))


def _describe(transfer: Transfer) -> str:
    remark = f" ({transfer.remark})" if transfer.remark else ""
    return f"{number(transfer.gbit or 0)} Gb/s{remark}"


def _for_each(hosts: Iterable[str], rail: str, shared: LinkResult) -> dict[str, LinkResult]:
    return {host: replace(shared, link=port_of(host, rail), host=host) for host in hosts}


class Throughput:
    def __init__(self, rate: float, least_percent: float) -> None:
        self.unusable: dict[Rail, str] = {}  # why a port could carry no test traffic
        self._rate, self._least = rate, least_percent
        self._of: dict[Rail, list[Transfer]] = defaultdict(list)

    def add(self, transfer: Transfer) -> None:
        rail, *hosts = transfer.route
        for host in hosts:
            self._of[host, rail].append(transfer)

    def _percent(self, gbit: float | None) -> float:
        return 100 * (gbit or 0) / self._rate

    def is_slow(self, transfer: Transfer) -> bool:
        return transfer.gbit is not None and self._percent(transfer.gbit) < self._least

    def answer(self, *both_ways: Transfer | None) -> Answer:
        if any(each and self.is_slow(each) for each in both_ways):
            return False
        return True if all(each and each.gbit is not None for each in both_ways) else None

    def best(self, host: str, rail: str) -> list[float | None]:
        """Gb/s sent, and received."""
        measured = [(t.route, t.gbit) for t in self._of[host, rail] if t.gbit is not None]
        return [
            max((gbit for route, gbit in measured if (route.sender == host) == out), default=None)
            for out in (True, False)
        ]

    def slow(self, rail: str, hosts: Iterable[str]) -> list[Transfer]:
        return list(dict.fromkeys(t for h in hosts for t in self._of[h, rail] if self.is_slow(t)))

    def _miss(self, slow: Sequence[Transfer]) -> tuple[float, str]:
        value = self._percent(statistics.median_low(each.gbit or 0 for each in slow))
        share = f"{number_apart_from(value, self._least)}% of {number(self._rate)} Gb/s"
        return value, f"{share}, gate is at least {number(self._least)}%"

    def results(
        self, rail: str, hosts: Sequence[str], found: Isolation, leaf_of: Mapping[str, str]
    ) -> list[LinkResult]:
        results = {host: self._slow_port(host, rail) for host in found.guilty}
        for host in found.cleared:
            worse_way = min(map(self._percent, self.best(host, rail)))
            results[host] = LinkResult(port_of(host, rail), host, worse_way)
        of_leaves = []
        for leaf in found.leaves:
            under = [host for host in hosts if leaf_of.get(host) == leaf]
            said = f"the switch or its uplinks slow rail {rail}"
            shared = self._shared(rail, under, Part.at("", "leaf", leaf), "links.slow_leaf", said)
            of_leaves.append(shared)
            results = _for_each(under, rail, shared) | results
        # A slow transfer with a faulty partner says nothing of this end.
        guilty, whole_rail = set(found.guilty), Part.at("", "rail", rail)
        suspects = [
            host
            for host in found.unexplained
            if host not in results
            and any(guilty.isdisjoint(t.route[1:]) for t in self.slow(rail, [host]))
        ]
        if suspects:
            said = f"which of {_few(suspects)} is slow is not isolated"
            if len(suspects) > 2 and not found.cleared and not found.guilty:
                said = "every pair of servers is slow, so look at the switches and the settings"
            shared = self._shared(rail, suspects, whole_rail, "links.slow_rail", said)
            results |= _for_each(suspects, rail, shared)
        every = {host: results.get(host) or self._untested(host, rail) for host in hosts}
        return [*shared_if_alike(every, whole_rail).values(), *of_leaves]

    def _slow_port(self, host: str, rail: str) -> LinkResult:
        slow = self.slow(rail, [host])
        sent = {t.route.receiver: t for t in slow if t.route.sender == host}
        received = {t.route.sender: t for t in slow if t.route.receiver == host}
        ways = [
            f"{verb} " + _few(f"{_describe(t)} {word} {partner}" for partner, t in each.items())
            for verb, word, each in (("sent", "to", sent), ("received", "from", received))
            if each
        ]
        value, miss = self._miss(slow)
        finding = Finding("fail", "links.throughput", f"it {', and '.join(ways)}: {miss}")
        return LinkResult(port_of(host, rail), host, value, (finding,))

    def _shared(
        self, rail: str, hosts: Sequence[str], part: Part, signature: str, said: str
    ) -> LinkResult:
        slow = self.slow(rail, hosts)
        value, miss = self._miss(slow)
        first = slow[0]
        example = f"{first.route.sender} to {first.route.receiver} at {_describe(first)}"
        said += f": {counted(len(slow), 'slow transfer')}, such as {example}; typically {miss}"
        return LinkResult(NO_LINK, None, value, (Finding("fail", signature, said),), part)

    def _untested(self, host: str, rail: str) -> LinkResult:
        link = port_of(host, rail)
        if why := self.unusable.get((host, rail)):
            return doubt(link, host, "links.not_driven", f"it could not be tested: {why}")
        for transfer in reversed(self._of[host, rail]):
            if transfer.gbit is None and transfer.remark:
                _, sender, receiver = transfer.route
                said = f"the transfer from {sender} to {receiver} failed: {transfer.remark}"
                return doubt(link, host, "links.not_driven", said)
        said = "some of its ports are not proven, since they had no working partner"
        return doubt(link, host, "links.no_partner", said, Part.at("", "rail", rail))
