"""A modelled InfiniBand fabric: each server's ports on one leaf, and every leaf on two spines."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from pytest_burnin.formats.ibnetdiscover import LANE_GBIT
from pytest_burnin.formats.perfquery import BYTES_PER_WORD
from pytest_burnin.simulation.clock import Clock
from pytest_burnin.simulation.systems import System

_SPINES = ("spine1", "spine2")
_UPLINKS_TO_EACH = 2
_LANES = 4
_USUAL_PORTS = 64
_BUSY_SHARE = 0.5
_ERROR_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "symbol_error",
    "port_rcv_errors",
)


def rail(slot: int) -> str:
    return f"mlx5_{slot}"


def guid_of(description: str) -> str:
    return hashlib.sha256(description.lower().encode()).hexdigest()[:16]


def clean_counters(system: System, elapsed: float) -> dict[str, int]:
    """Of a sound port. Virtual time passes only under load, so its traffic follows from that."""
    words = int(system.port_gbit * 1e9 / 8 * _BUSY_SHARE * elapsed / BYTES_PER_WORD)
    return {**dict.fromkeys(_ERROR_COUNTERS, 0), "port_xmit_data": words, "port_rcv_data": words}


class ModelledSwitches:
    def __init__(self, system: System, leaves: Mapping[str, str], clock: Clock) -> None:
        """`leaves` are by host."""
        self._system, self._leaves, self._clock = system, leaves, clock

    def _cables(self) -> dict[str, list[tuple[str, int]]]:
        """By each node's description, the far node and port of each of its ports in turn."""
        ends: dict[str, list[tuple[str, int]]] = defaultdict(list)
        slots = range(len(self._system.modules))
        pairs = [(f"{h} {rail(slot)}", leaf) for h, leaf in self._leaves.items() for slot in slots]
        for leaf in dict.fromkeys(self._leaves.values()):
            pairs += [(leaf, spine) for spine in _SPINES for _ in range(_UPLINKS_TO_EACH)]
        for one, other in pairs:
            ends[one].append((other, len(ends[other]) + 1))
            ends[other].append((one, len(ends[one])))
        return ends

    @cached_property
    def listing(self) -> str:
        """As `ibnetdiscover` prints it."""
        ends, switches = self._cables(), {*self._leaves.values(), *_SPINES}
        lids = {node: lid for lid, node in enumerate(ends, 1)}
        ids = {node: f'"{"S" if node in switches else "H"}-{guid_of(node)}"' for node in ends}
        speed = next(n for n, gbit in LANE_GBIT.items() if gbit * _LANES == self._system.port_gbit)
        size = max(_USUAL_PORTS, *map(len, ends.values()))
        lines = ["# Topology file: simulated"]
        for node, cables in ends.items():
            if node in switches:
                own_guid = own_lid = ""
                title = f'Switch\t{size} {ids[node]}\t# "{node}" base port 0 lid {lids[node]} lmc 0'
            else:
                own_guid, own_lid = f"({guid_of(node)}) ", f"lid {lids[node]} lmc 0 "
                title = f'Ca\t1 {ids[node]}\t# "{node}"'
            lines += ["", title]
            for port, (far, far_port) in enumerate(cables, 1):
                far_guid = "" if far in switches else f"({guid_of(far)}) "
                lines.append(
                    f"[{port}]{own_guid}\t{ids[far]}[{far_port}]{far_guid}\t"
                    f'# {own_lid}"{far}" lid {lids[far]} {_LANES}x{speed}'
                )
        return "\n".join(lines) + "\n"

    def counters(self, wanted: Mapping[str, Sequence[int]]) -> dict[str, dict[str, int]]:
        """By "LID/port", as the agent gives `perfquery`'s."""
        clean = clean_counters(self._system, self._clock.elapsed)
        return {f"{lid}/{port}": clean for lid, ports in wanted.items() for port in ports}
