"""A cabling sheet, as it bears on the servers under test."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pytest_burnin.checks.network.cabling import compare
from pytest_burnin.checks.network.ib_links import Wires
from pytest_burnin.checks.network.link_result import Claim, counting, link_between, port_of
from pytest_burnin.checks.network.rails import Ports
from pytest_burnin.diagnosis.hardware.topology import Rail
from pytest_burnin.formats.lldp import Neighbour
from pytest_burnin.spec.cabling import Cable, Plug, short_name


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


def cable_claims(
    cables: Sequence[Cable],
    ports: Ports,
    absent: Collection[str],
    wires: Wires,
    lldp: Mapping[str, Sequence[Neighbour]],
) -> tuple[list[Claim], int]:
    """And how many links the sheet lacks. The cables of `absent` servers are not judged."""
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
    claims = []
    for checked in compared.cables:
        a, b = checked.cable.a, checked.cable.b
        findings = [replace(checked.finding, parts=[])] if checked.finding else []
        at_servers = [
            ours.get(end.key) or (hosts[end.key.device], end.port)
            for end in (a, b)
            if end.key.device in hosts
        ]
        claims += [counting(port_of(*rail), rail[0], findings) for rail in at_servers]
        claims += [counting(link_between(a, b), None, findings)] * (not at_servers)
    return claims, len(compared.unlisted)
