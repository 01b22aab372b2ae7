"""A cabling sheet against the neighbours that were found."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_burnin.checks.network.ib_links import Wires, switch_names
from pytest_burnin.checks.network.link_result import LinkResult, counting, link_between, port_of
from pytest_burnin.checks.network.rails import Ports
from pytest_burnin.diagnosis.hardware.topology import Rail, described_as
from pytest_burnin.formats.ibnetdiscover import End, Link, Topology
from pytest_burnin.formats.lldp import Neighbour
from pytest_burnin.results.faults import Finding, Severity
from pytest_burnin.spec.cabling import Cable, Plug, port_labels, port_numbers, short_name

Status = Literal["as_planned", "missing", "elsewhere", "not_seen"]


@dataclass(frozen=True)
class Checked:
    cable: Cable  # with an InfiniBand switch's ports by their numbers
    status: Status
    finding: Finding | None = None  # None only if it is as planned


@dataclass(frozen=True)
class Comparison:
    cables: list[Checked]  # in the sheet's order
    unlisted: list[tuple[Plug, Plug]]  # links with neither end on the sheet


def compare(
    cables: Sequence[Cable],
    topology: Topology | None = None,
    attached: Mapping[Rail, Link] | None = None,
    lldp: Mapping[str, Iterable[Neighbour]] | None = None,
    down: Collection[Rail] = (),
) -> Comparison:
    """`attached` names adapters by GUID, and `lldp` is by host.

    `down` are host ports known to have no link. Silence on LLDP does not show that.
    """
    seen = _Seen({Plug(*rail).key for rail in down})
    if topology:
        on_sheet = {plug.key.device for cable in cables for plug in (cable.a, cable.b)}
        seen.add_fabric(topology, attached or {}, on_sheet)
        cables = seen.numbered(cables)
    planned = {plug.key: cable for cable in cables for plug in (cable.a, cable.b)}
    for host, neighbours in (lldp or {}).items():
        for interface, device, port in neighbours:
            far = Plug(device or "a device with no name", port or "unknown")
            seen.add(Plug(host, interface), far)
            if not device:
                seen.nameless.add(far.key.device)
    unlisted = [(a, b) for a, b in seen.links.values() if not {a.key, b.key} & planned.keys()]
    return Comparison([_check(cable, seen, planned) for cable in cables], unlisted)


class _Seen:
    def __init__(self, empty: set[Plug]) -> None:
        self.empty = empty
        self.links: dict[frozenset[Plug], tuple[Plug, Plug]] = {}
        self.peers: dict[Plug, dict[Plug, Plug]] = defaultdict(dict)  # by both ends' keys
        self.nameless: set[str] = set()  # devices that could be any on the sheet
        self._sizes: dict[str, int | None] = {}  # each InfiniBand switch's count of ports
        self._labels: dict[Plug, str] = {}  # on the switches whose ports the sheet gives by label

    def add(self, a: Plug, b: Plug) -> None:
        self.links.setdefault(frozenset((a.key, b.key)), (a, b))
        self.peers[a.key][b.key] = b
        self.peers[b.key][a.key] = a

    def add_fabric(
        self, topology: Topology, attached: Mapping[Rail, Link], on_sheet: set[str]
    ) -> None:
        rails = {link.a: Plug(*rail) for rail, link in attached.items()}
        taken = {rail.key for rail in rails.values()}
        names = switch_names(topology, on_sheet)

        def plug(end: End) -> Plug:
            if end.guid in names:
                return Plug(names[end.guid], str(end.port))
            if end in rails:
                return rails[end]
            said = described_as(end)
            if said and said.key not in taken and said.key.device != "localhost":
                return said
            self.nameless.add(end.guid)
            return Plug(end.guid, str(end.port))

        for link in topology.links:
            if link.a.kind != "aggregation":
                self.add(plug(link.a), plug(link.b))
        self._sizes = {name: topology.nodes[key].ports for key, name in names.items()}
        for name, size in self._sizes.items() if topology.whole else ():
            ports = (Plug(name, str(n + 1)) for n in range(size or 0))
            self.empty.update(port for port in ports if port not in self.peers)

    def numbered(self, cables: Sequence[Cable]) -> list[Cable]:
        """A sheet may have a port's label, such as 1/17/1, where ibnetdiscover has its number."""
        written = defaultdict(list)
        for device, port in (plug.key for cable in cables for plug in (cable.a, cable.b)):
            written[device].append(port)
        numbers: dict[Plug, str] = {}
        for switch, size in self._sizes.items():
            if own := port_numbers(written[switch], size):
                numbers |= {Plug(switch, label): str(number) for label, number in own.items()}
                self._labels |= {Plug(switch, str(n)): to for n, to in port_labels(size).items()}
        return [
            Cable(where, *(Plug(p.device, numbers.get(p.key, p.port)) for p in (a, b)))
            for where, a, b in cables
        ]

    def label(self, plug: Plug) -> str:
        return f"{plug} ({label})" if (label := self._labels.get(plug.key)) else str(plug)

    def might_be(self, found: Plug, planned: Plug) -> bool:
        """Whether the two could be one port, under names that cannot be compared."""
        if planned in self.peers or planned in self.empty:
            return False
        if found.device in self.nameless:
            return True
        styles = {re.sub(r"\d+", "0", plug.port) for plug in (found, planned)}
        return found.device == planned.device and len(styles) == 2


def _check(cable: Cable, seen: _Seen, planned: Mapping[Plug, Cable]) -> Checked:
    ends = ((cable.a, cable.b), (cable.b, cable.a))
    found = tuple((near, far) for near, _ in ends for far in seen.peers.get(near.key, {}).values())
    leads = " and ".join(f"{seen.label(near)} leads to {seen.label(far)}" for near, far in found)

    def checked(status: Status, signature: str, what: str) -> Checked:
        severity: Severity = "error" if status == "not_seen" else "fail"
        said = (
            f"the cable from {seen.label(cable.a)} to {seen.label(cable.b)} ({cable.where}) {what}"
        )
        finding = Finding(severity, f"cable.{signature}", said, [str(cable.a), str(cable.b)])
        return Checked(cable, status, finding)

    if any(len(seen.peers.get(near.key, ())) > 1 for near, _ in ends):
        return checked("not_seen", "not_seen", f"is not proven, as a name is used twice: {leads}")
    if cable.b.key in seen.peers.get(cable.a.key, ()):
        return Checked(cable, "as_planned")
    if not found:
        if {cable.a.key, cable.b.key} & seen.empty:
            return checked("missing", "missing", "is missing or dead")
        return checked("not_seen", "not_seen", "is not proven, as neither end was seen")
    meant = dict(ends)
    if all(seen.might_be(far.key, meant[near].key) for near, far in found):
        why = f"is not proven: {leads}, a name that cannot be compared with the sheet's"
        return checked("not_seen", "not_seen", why)
    other = planned.get(found[0][1].key)
    if other and {far.key for _, far in found} == {other.a.key, other.b.key}:
        return checked("elsewhere", "swapped", f"is swapped with {other.where}: {leads}")
    return checked("elsewhere", "elsewhere", f"goes elsewhere: {leads}")


def _spellings(ports: Ports) -> dict[Plug, Rail]:
    """A sheet may call a RoCE port by its device or by its interface. The device's name wins."""
    found = {Plug(host, name).key: (host, name) for host, own in ports.items() for name in own}
    for host, own in ports.items():
        for name, port in own.items():
            if port["kind"] == "roce" and port["netdev"]:
                found[Plug(host, port["netdev"]).key] = (host, name)
    return found


def planned_ends(cables: Sequence[Cable], ports: Ports) -> dict[Rail, Plug]:
    ours = _spellings(ports)
    ends = (pair for cable in cables for pair in ((cable.a, cable.b), (cable.b, cable.a)))
    return {ours[near.key]: far for near, far in ends if near.key in ours}


def lldp_ends(lldp: Mapping[str, Sequence[Neighbour]], ports: Ports) -> dict[Rail, Plug]:
    ours = _spellings(ports)
    return {
        ours[near]: Plug(device, port or "unknown")
        for host, neighbours in lldp.items()
        for interface, device, port in neighbours
        if device and (near := Plug(host, interface).key) in ours
    }


def cable_results(
    cables: Sequence[Cable],
    ports: Ports,
    absent: Collection[str],
    wires: Wires,
    lldp: Mapping[str, Sequence[Neighbour]],
) -> tuple[list[LinkResult], int]:
    """Also counts the links that the sheet lacks. Cables of `absent` servers are not judged."""
    ours, hosts = _spellings(ports), {short_name(host): host for host in ports}
    away = set(map(short_name, absent)) - hosts.keys()
    written = {ours[p.key]: p.port for c in cables for p in (c.a, c.b) if p.key in ours}

    def as_on_the_sheet(host: str, neighbour: Neighbour) -> Neighbour:
        rail = ours.get(Plug(host, neighbour.interface).key)
        return neighbour._replace(interface=written[rail]) if rail in written else neighbour

    compared = compare(
        [cable for cable in cables if away.isdisjoint((cable.a.key.device, cable.b.key.device))],
        wires.topology if wires.topology.links else None,
        wires.attached,
        {host: [as_on_the_sheet(host, n) for n in each] for host, each in lldp.items()},
        [
            (h, said)
            for (h, name), said in written.items()
            if ports[h][name]["rate_gbit"] is None and not ports[h][name]["up"]
        ],
    )
    results = []
    for checked in compared.cables:
        a, b = checked.cable.a, checked.cable.b
        findings = [replace(checked.finding, parts=[])] if checked.finding else []
        at_servers = [
            ours.get(end.key) or (hosts[end.key.device], end.port)
            for end in (a, b)
            if end.key.device in hosts
        ]
        results += [counting(port_of(*rail), rail[0], findings) for rail in at_servers]
        if not at_servers:
            results.append(counting(link_between(a, b), None, findings))
    return results, len(compared.unlisted)
