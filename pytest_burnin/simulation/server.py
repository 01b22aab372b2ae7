"""One modelled server, built from what the inventory says of it."""

from __future__ import annotations

from uuid import UUID

from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.clock import Clock
from pytest_burnin.simulation.gpu import ModelledGpu, Planted, Surroundings
from pytest_burnin.simulation.systems import SYSTEMS

DRIVER = "580.95.05"
KERNEL = "6.8.0-85-generic"
TORCH = "2.9.0"
CUDA = "13.0"

_INLET_DEGREES = 23.0
_FREE_SHARE_OF_MEMORY = 0.97


class ModelledServer:
    def __init__(self, model: Message) -> None:
        self.system = system = SYSTEMS[model["system"]]
        self.clock = Clock()
        names: tuple[object, ...] = (model["seed"], model["host"].lower())
        chance = Chance.of(*names)
        self.boot_id = str(UUID(int=chance.getrandbits(128)))
        inlet, pace = _INLET_DEGREES + chance.spread(0.8), 1 + chance.spread(0.005)
        around = Surroundings(system, self.clock, inlet, pace)
        if model["replacements"]:
            names += (f"baseboard {model['replacements']}",)
        slots = (
            ModelledGpu(around, slot, Chance.of(*names, slot), _planted_in(slot, model["faults"]))
            for slot in range(len(system.modules))
        )
        self.gpus = {gpu.uuid: gpu for gpu in slots if not gpu.has("missing")}

    @property
    def available_memory(self) -> int:
        return int(self.system.host_memory_gib * 2**30 * _FREE_SHARE_OF_MEMORY)

    def pass_time_until(self, moment: float) -> None:
        if (seconds := moment - self.clock.elapsed) > 0:
            self.clock.elapsed = moment
            for gpu in self.gpus.values():
                gpu.pass_time(seconds)


def _planted_in(slot: int, faults: list[Message]) -> list[Planted]:
    return [Planted(f["fault"], f["size"] or 0, f["at"]) for f in faults if slot in f["gpus"]]
