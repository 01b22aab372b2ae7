"""The most that the hardware can give: an all-reduce's speed, and a host's memory."""

from __future__ import annotations

from typing import NamedTuple

from pytest_burnin.diagnosis.wording import counted, number
from pytest_burnin.results.records import Unmeasured
from pytest_burnin.spec.profile import Profile

MOST_OF_THE_WIRES = 1.15  # NVLS reaches 107%; more means that the profile is wrong
MOST_OF_A_HOST = 0.8  # of what is available: Linux grants any allocation, and kills later


class Bound(NamedTuple):
    speed: float  # bus bandwidth, in GB/s
    arithmetic: str


def nvlink_bound(profile: Profile) -> Bound | Unmeasured:
    gate, links = profile.gates.get("census.nvlink_speed"), profile.device.nvlinks
    if not (gate and gate.min and links and profile.device.has_nvlinks):
        return Unmeasured("the profile needs device.nvlinks, and a min for census.nvlink_speed")
    speed = links * gate.min
    return Bound(speed, f"{links} NVLinks x {number(gate.min)} GB/s = {number(speed)} GB/s")


def ring_bound(profile: Profile, crosses_leaves: bool) -> Bound | Unmeasured:
    """A ring enters and leaves each server once on every rail, and crosses it over NVLink."""
    network = profile.network
    if not network.ports or not network.rate:
        return Unmeasured("the profile needs network.ports and network.rate for the bound")
    speed = network.ports * network.rate / 8
    steps = f"{counted(network.ports, 'port')} x {number(network.rate)} Gb/s / 8"
    if crosses_leaves and (ratio := network.oversubscription or 1) > 1:
        speed, steps = speed / ratio, f"{steps} / {number(ratio)} for oversubscription"
    over_the_network = f"{steps} = {number(speed)} GB/s"
    if isinstance(inside := nvlink_bound(profile), Unmeasured):
        return Bound(speed, over_the_network)
    return Bound(
        min(speed, inside.speed), f"the lesser of {over_the_network} and {inside.arithmetic}"
    )
