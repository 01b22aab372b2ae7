"""The InfiniBand links that bear on the servers under test, and what their shape says."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

from pytest_burnin.checks.network.link_result import (
    NO_LINK,
    Claim,
    counting,
    doubt,
    link_between,
    port_of,
)
from pytest_burnin.diagnosis.hardware import topology as rules
from pytest_burnin.diagnosis.hardware.topology import Rail
from pytest_burnin.formats.ibnetdiscover import End, Link, Topology
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.parts import Part
from pytest_burnin.spec.cabling import Plug, short_name

FABRIC = Part("", "fabric")
_NEARLY = 0.95  # people round an oversubscription


def merged(fabrics: Iterable[Topology]) -> Topology:
    whole = Topology({}, [], [])
    for each in fabrics:
        whole.nodes.update(each.nodes)
        whole.links.extend(each.links)
        whole.problems.extend(each.problems)
    return whole


def of_it(finding: Finding, link: Link) -> Finding:
    """For a message that follows the link's name."""
    return replace(finding, message=finding.message.replace(f"the link from {link}", "it"))


class Wires:
    def __init__(self, topology: Topology, port_guids: Mapping[Rail, str | None]) -> None:
        self.topology = topology
        self.attached = rules.attachments(topology, port_guids)
        self.between_switches = rules.switch_links(topology)
        names = {
            node.guid: short_name(node.description)
            for node in topology.nodes.values()
            if node.kind == "switch"
        }
        uses = Counter(names.values())
        # Unmanaged switches all describe themselves alike.
        self.names = {
            guid: name if uses[name] == 1 and re.fullmatch(r"\S+", name) else guid
            for guid, name in names.items()
        }
        self.leaves = {link.b.guid for link in self.attached.values()}
        self.on_a_path = self._on_a_path()
        # A storage leaf's uplinks may be slower by design, and carry none of our traffic.
        self.ours = [
            link
            for link in self.between_switches
            if link in self.on_a_path or not self.leaves.isdisjoint((link.a.guid, link.b.guid))
        ]

    def plug(self, end: End) -> Plug:
        return Plug(self.names.get(end.guid, end.guid), str(end.port))

    def name(self, link: Link) -> Part:
        return link_between(self.plug(link.a), self.plug(link.b))

    def _on_a_path(self) -> set[Link]:
        """The links on a shortest path between two leaves of one rail."""
        beside, leaves_of = defaultdict(set), defaultdict(set)
        for link in self.between_switches:
            beside[link.a.guid].add(link.b.guid)
            beside[link.b.guid].add(link.a.guid)
        for (_, rail), link in self.attached.items():
            leaves_of[rail].add(link.b.guid)
        hops = set()
        for leaves in set(map(frozenset, leaves_of.values())):
            for leaf in leaves:
                hops |= _hops_between(leaf, leaves, beside)
        return {link for link in self.between_switches if (link.a.guid, link.b.guid) in hops}

    def whole_leaves(self, oversubscription: float) -> set[str]:
        """The names of those whose uplinks add up to what their servers' ports were promised."""
        spare: dict[str, float] = defaultdict(float)
        for link in self.attached.values():
            spare[link.b.guid] -= _NEARLY * (link.gbit or 0) / oversubscription
        for link in self.on_a_path:
            for end in (link.a, link.b):
                spare[end.guid] += link.gbit or 0
        return {self.names[guid] for guid in self.leaves if spare[guid] >= 0}

    def gaps(self) -> list[Claim]:
        return [counting(NO_LINK, None, [each], FABRIC) for each in rules.incomplete(self.topology)]

    def claims(self, rate: float, up: Collection[Rail]) -> list[Claim]:
        """`up` are the servers' ports that must be in the fabric."""
        slow = rules.slow_links(self.ours, rate) | rules.slow_links(self.ours)
        claims = [
            counting(self.name(link), None, [of_it(slow[link], link)] if link in slow else [])
            for link in self.ours
        ]
        for guid, finding in rules.uneven_uplinks(self.topology, self.leaves).items():
            said = replace(finding, message=finding.message.replace(str(finding.parts[0]), "it"))
            claims.append(counting(Part.at("", "leaf", self.names[guid]), None, [said]))
        unseen = "it is up, but ibnetdiscover does not show it on a switch"
        return [
            *self.gaps(),
            *claims,
            *(
                doubt(port_of(*rail), rail[0], "port.not_in_fabric", unseen)
                for rail in up
                if rail not in self.attached and self.names and self.topology.whole
            ),
        ]


def _hops_between(
    start: str, ends: Collection[str], beside: Mapping[str, set[str]]
) -> set[tuple[str, str]]:
    """Each in both directions."""
    rings, seen = [{start}], {start}
    while ring := {far for near in rings[-1] for far in beside[near]} - seen:
        rings.append(ring)
        seen |= ring
    hops, wanted = set(), set(ends)
    for inner, outer in reversed(list(pairwise(rings))):
        for far in outer & wanted:
            for near in beside[far] & inner:
                hops |= {(near, far), (far, near)}
                wanted.add(near)
    return hops
