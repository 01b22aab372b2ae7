"""Which of a server's ports are its compute ports, and whether they are up as ordered."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pytest_burnin.checks.network.link_result import (
    LinkResult,
    counting,
    doubt,
    port_of,
    shared_if_alike,
)
from pytest_burnin.diagnosis.hardware.topology import Rail
from pytest_burnin.diagnosis.isolation.pair_blame import LEAST_FOR_A_SWITCH
from pytest_burnin.diagnosis.isolation.pairs import by_leaf
from pytest_burnin.diagnosis.measurements.bandwidth_limits import MOST_OF_THE_WIRES
from pytest_burnin.results.faults import CannotJudge, Finding
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.parts import Part
from pytest_burnin.spec.layer import Network

Port = Mapping[str, Any]
Ports = Mapping[str, Mapping[str, Port]]  # by host, then by name

NOT_ON_EFA = ("links.throughput", "links.port_errors", "links.error_rate")
WHY_NOT_ON_EFA = (
    "the rails are AWS EFA, whose driver gives only a nominal rate and counts no errors of the "
    "wire; the collectives still test them, so waive {} in the profile"
).format(", ".join(NOT_ON_EFA))


def line_rate(network: Network) -> float:
    if not network.rate:
        raise CannotJudge(
            "the profile gives no line rate; add one, as in `network: {ports: 8, rate: 400Gb/s}`",
            signature="setup.no_rate",
        )
    return float(network.rate)


def choose_rails(declared: Sequence[str], ports: Ports, network: Network) -> list[str]:
    rate = line_rate(network)
    if declared and network.ports not in (None, len(declared)):
        said = f"the inventory's network.rails lists {counted(len(declared), 'port')}"
        said += f", and the profile's network.ports is {network.ports}; make them agree"
        raise CannotJudge(said, signature="setup.no_rails")
    if declared:
        return list(declared)
    votes = Counter(
        name
        for own in ports.values()
        for name, port in own.items()
        if port["kind"] != "ethernet" and port["rate_gbit"] == rate
    )
    usual = [name for name, count in votes.items() if 2 * count > len(ports)]
    usual.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(6), name))
    if len(usual) == network.ports:
        return usual
    listed = f" ({', '.join(usual)})" if usual else ""
    raise CannotJudge(
        f"most servers have {counted(len(usual), 'RDMA port')} at {number(rate)} Gb/s{listed}, "
        f"and the profile's network.ports is {network.ports or 'not given'}; list the compute "
        "ports in the inventory, as in `network: {rails: [mlx5_0, mlx5_1]}` or `{rails: [eth0]}`",
        signature="setup.no_rails",
    )


def kind_of(rail: str, ports: Ports) -> str | None:
    kinds = Counter(own[rail]["kind"] for own in ports.values() if rail in own)
    return kinds.most_common(1)[0][0] if kinds else None


def refuse_efa(rails: Sequence[str], ports: Ports) -> None:
    if any(kind_of(rail, ports) == "efa" for rail in rails):
        raise CannotJudge(f"it cannot be judged: {WHY_NOT_ON_EFA}", signature="setup.efa")


def port_trouble(port: Port, kind: str | None, rate: float) -> Finding | None:
    """`kind` is the usual kind of the ports on this rail."""
    if port["kind"] != kind:
        said = f"it is set to {port['kind']}, and the rest of its rail to {kind}"
        return Finding("error", "port.mode", said)
    if port["state"].startswith("unreadable"):
        return Finding("error", "port.unreadable", "its state could not be read")
    if port["state"].startswith(("INIT", "ARMED")):
        return Finding("error", "port.inactive", f"it is not active: {port['state']}")
    if not port["up"]:
        state = "" if port["state"] == "down" else f" ({port['state']})"
        return Finding("fail", "port.down", f"it is down{state}")
    if not port["rate_gbit"]:
        return Finding("error", "port.unreadable", "its rate could not be read")
    if port["rate_gbit"] < rate:
        said = f"it is up at {number(port['rate_gbit'])} Gb/s, not {number(rate)}"
        if kind == "efa":
            return Finding("error", "setup.efa", f"{said}, but AWS EFA's rate is only nominal")
        return Finding("fail", "port.rate", said)
    return None


def _absent(own: Mapping[str, Port], kind: str | None, rails: int, rate: float) -> Finding:
    if kind is None:
        said = "there is no such port; correct the inventory's network.rails"
        return Finding("error", "setup.no_rail", said)
    alike = [port for port in own.values() if port["kind"] == kind]
    if not alike and kind != "ethernet":
        return Finding("error", "setup.no_rail", f"it has no {kind} port; is the driver loaded?")
    if sum((port["rate_gbit"] or 0) >= rate for port in alike) >= rails:
        said = f"there is no such port, though it has enough under other names: {', '.join(own)}"
        return Finding("error", "setup.no_rail", said)
    return Finding("fail", "port.missing", "it is missing, and other servers have it")


def port_results(
    rails: Sequence[str],
    ports: Ports,
    rate: float,
    leaf_of: Mapping[Rail, str],
    far_ends: Mapping[Rail, str],
) -> list[LinkResult]:
    results = []
    for rail in rails:
        kind, own = kind_of(rail, ports), {}
        for host, has in ports.items():
            trouble = (
                port_trouble(has[rail], kind, rate)
                if rail in has
                else _absent(has, kind, len(rails), rate)
            )
            own[host] = counting(port_of(host, rail), host, [trouble] if trouble else [])
        own = shared_if_alike(own, Part.at("", "rail", rail))
        leaves = {host: leaf_of[host, rail] for host in own if (host, rail) in leaf_of}
        for leaf, hosts in by_leaf(leaves, leaves).items():
            under = {host: own[host] for host in hosts}
            own |= shared_if_alike(under, Part.at("", "leaf", leaf), LEAST_FOR_A_SWITCH)
        results += [
            with_far_end(result, far_ends.get((host, rail))) for host, result in own.items()
        ]
    return results


def with_far_end(result: LinkResult, far_end: str | None) -> LinkResult:
    if not far_end or result.shared:
        return result
    return result.with_advice(f"its other end is {far_end}")


def excusing(without_gpudirect: Collection[str], results: Sequence[LinkResult]) -> list[LinkResult]:
    """Host memory may not feed all ports at once, so a shortfall without GPUDirect is an error.

    So is that of a shared part, if most of its slow servers had no GPUDirect.
    """
    advice = "it had no GPUDirect, so turn that on and run again"
    behind = [r for r in results if r.host and r.shared and r.findings]
    slow = Counter(r.shared for r in behind)
    lacking = Counter(r.shared for r in behind if r.host in without_gpudirect)
    shared = {part for part, count in lacking.items() if 2 * count > slow[part]}
    return [
        r.with_advice(advice, "error") if r.host in without_gpudirect or r.shared in shared else r
        for r in results
    ]


def if_plausible(result: LinkResult) -> LinkResult:
    """A rate that the profile understates would let a slow port pass."""
    if result.findings or result.value <= 100 * MOST_OF_THE_WIRES:
        return result
    why = "its ports are faster than the profile's network.rate allows; correct that"
    return doubt(result.link, result.host, "setup.wrong_profile", why, Part("", "network"))
