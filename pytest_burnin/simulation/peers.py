"""The paces and faults of a load's servers. They are pooled at the barrier."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_burnin.simulation.hardware.server import SimulatedServer

KILLED_BY = {
    "off_the_bus": "unspecified launch failure",
    "uncorrected_ecc": "uncorrectable ECC error encountered",
}


class JobPeers(NamedTuple):
    """Paces are shares of a healthy speed, and times are seconds of the run."""

    servers: int = 0
    leaf: str | None = None  # None: they are on several
    port_pace: float = 1
    uplink_pace: float = 1
    nvlink_pace: float = math.inf
    sum_pace: float = 1
    spoilt_from: float = math.inf
    hangs_at: float = math.inf
    breaks_at: float = math.inf

    def joined_by(self, other: JobPeers) -> JobPeers:
        """The worst of each holds for all."""
        leaf = other.leaf if not self.servers or self.leaf == other.leaf else None
        return JobPeers(self.servers + other.servers, leaf, *map(min, self[2:], other[2:]))


def as_a_peer(server: SimulatedServer) -> JobPeers:
    return JobPeers(
        servers=1,
        leaf=server.leaf,
        port_pace=server.worst_left_by("slow_cable"),
        uplink_pace=server.left_by("slow_switch"),
        nvlink_pace=min(gpu.nvlink_pace for gpu in server.slots),
        sum_pace=server.left_by("slow_all_reduce"),
        spoilt_from=server.first_of("wrong_sum"),
        hangs_at=server.first_of("hang"),
        breaks_at=min(server.first_of(fault, server.clock.elapsed) for fault in KILLED_BY),
    )
