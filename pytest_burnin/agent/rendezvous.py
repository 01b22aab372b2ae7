"""Where the ranks of a job on several servers find each other."""

from __future__ import annotations

import socket
from pathlib import Path

import psutil

from pytest_burnin.launch.protocols.agent import MeetingPlace
from pytest_burnin.probes import host
from pytest_burnin.results.faults import CannotJudge


def addresses_by_interface() -> dict[str, str]:
    states = psutil.net_if_stats()
    return {
        name: address.address
        for name, each in psutil.net_if_addrs().items()
        for address in reversed(each)
        if address.family == socket.AF_INET and name in states and states[name].isup
    }


def meeting_place(interface: str | None) -> MeetingPlace:
    """An interface, its address, and a port that is free on it."""
    addresses = addresses_by_interface()
    likely = (*_with_a_default_route(), *sorted(addresses))
    chosen = interface or next((name for name in likely if name in addresses and name != "lo"), "")
    if chosen not in addresses:
        lacks = f"{chosen} is not up with" if chosen else "no interface has"
        raise CannotJudge(
            f"{lacks} an IPv4 address, so its ranks cannot meet the others; "
            "name one that has under the inventory's network.interface",
            signature="setup.no_interface",
        )
    with socket.socket() as probe:
        probe.bind((addresses[chosen], 0))
        return {"interface": chosen, "address": addresses[chosen], "port": probe.getsockname()[1]}


def _with_a_default_route() -> list[str]:
    routes = map(str.split, (host.read(Path("/proc/net/route")) or "").splitlines())
    return [route[0] for route in routes if route[1:2] == ["00000000"]]
