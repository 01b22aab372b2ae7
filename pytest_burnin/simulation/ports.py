"""A modelled server's InfiniBand ports, and what `ib_write_bw` would measure on them."""

from __future__ import annotations

import math

from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.gpu import ModelledGpu
from pytest_burnin.simulation.server import ModelledServer
from pytest_burnin.simulation.supervisor import ModelledSupervisor
from pytest_burnin.simulation.switches import clean_counters, guid_of, rail

_SHARE_OF_LINE_RATE = 0.975
_ERRORS_FOR_EACH_RETRAIN = 1000
_MOST_SYMBOL_ERRORS, _MOST_RETRAINS = 2**16 - 1, 2**8 - 1  # where the counters stick


def nic_firmware(server: ModelledServer) -> Message:
    nic = {"version": "28.39.3560", "board": "MT_0000000838", "rdma": True}
    return {"nics": [{"name": rail(slot.slot), **nic} for slot in server.slots]}


def read_ports(server: ModelledServer) -> Message:
    ports = {
        name: {
            "kind": "infiniband",
            "device": name,
            "port": 1,
            "up": True,
            "state": "ACTIVE, LinkUp",
            "rate_gbit": server.system.port_gbit,
            "port_guid": f"0x{guid_of(f'{server.host} {name}')}",
            "counters": _counters(slot),
        }
        for name, slot in _by_rail(server).items()
    }
    return {"ports": ports, "boot": server.boot_id, "lacks": {"lldpctl": "it is not modelled"}}


def _by_rail(server: ModelledServer) -> dict[str, ModelledGpu]:
    return {rail(slot.slot): slot for slot in server.slots}


def _counters(slot: ModelledGpu) -> dict[str, int]:
    now, noise = slot.clock.elapsed, (p for p in slot.planted if p.fault == "noisy_cable")
    errors = int(sum(p.size * max(0, now - p.at) / 3600 for p in noise))
    return clean_counters(slot.system, now) | {
        "symbol_error": min(errors, _MOST_SYMBOL_ERRORS),
        "link_error_recovery": min(math.ceil(errors / _ERRORS_FOR_EACH_RETRAIN), _MOST_RETRAINS),
    }


def run_traffic(
    server: ModelledServer,
    supervisor: ModelledSupervisor,
    listen: Message,
    send: Message,
    orders: Message,
) -> Message:
    """As the real agent's. Where that gives a sender an address, this gives it the far end."""
    slots = _by_rail(server)

    def end(name: str) -> Message:
        paces = {"pace": slots[name].left_by("slow_cable"), "uplink": server.left_by("slow_switch")}
        return {"leaf": server.leaf, **paces}

    supervisor.emit({"event": "listening", "places": {name: end(name) for name in listen}})
    sent: Message = {name: {"trouble": None} for name in send}
    for name, far in supervisor.hear()["places"].items():
        near = end(name)
        limits = ("pace",) if near["leaf"] == far["leaf"] else ("pace", "uplink")
        pace = min(each[limit] for each in (near, far) for limit in limits)
        share = _SHARE_OF_LINE_RATE * pace * (1 + slots[name].chance.jitter(0.005))
        gbit = round(server.system.port_gbit * share, 2)
        sent[name] |= {"gbit": gbit, "log": f"ib_write_bw (simulated) on {name}: {gbit} Gb/s"}
    supervisor.sample_every(orders["seconds"])
    supervisor.wait(orders["seconds"])
    supervisor.emit({"event": "sent"})
    supervisor.hear()
    return {"send": sent, "listen": {name: {"trouble": None} for name in listen}}
