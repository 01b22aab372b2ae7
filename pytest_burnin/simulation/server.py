"""One modelled server, built from what the inventory says of it."""

from __future__ import annotations

import math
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
_WATTS_BESIDE_A_GPU = 300  # processors, NICs and fans
_FREE_SHARE_OF_MEMORY = 0.97


class ModelledServer:
    def __init__(self, model: Message, level: str = "l10") -> None:
        self.system = system = SYSTEMS[model["system"]]
        self.clock = Clock()
        self.host: str = model["host"]
        self.leaf: str = model["leaf"]
        names = (model["seed"], self.host.lower())
        chance = Chance.of(*names)
        replaced: list[int] = model["replacements"]
        # No GPU is replaced without a reboot.
        self.boot_id = str(UUID(int=chance.getrandbits(128) ^ len(replaced)))
        self.inlet, pace = _INLET_DEGREES + chance.spread(0.8), 1 + chance.spread(0.005)
        around = Surroundings(system, self.clock, self.inlet, pace, model["rack"])
        faults = [fault for fault in model["faults"] if fault["level"] <= level]  # l10 < l11
        # A slot also holds the faults of its port, and those of the server and all that it shares.
        self.slots = [
            ModelledGpu(around, slot, Chance.of(*names, name), _planted_in(slot, faults))
            for slot in range(len(system.modules))
            for name in [str(slot) + " anew" * replaced.count(slot)]
        ]
        self.gpus = {gpu.uuid: gpu for gpu in self.slots if not gpu.has("missing")}
        self.supply_lost_at: float | None = None
        self._draws: list[tuple[float, float]] = []  # until when, and how many watts
        self._has_soaked = False

    @property
    def available_memory(self) -> int:
        return int(self.system.host_memory_gib * 2**30 * _FREE_SHARE_OF_MEMORY)

    @property
    def watts(self) -> float:
        return _WATTS_BESIDE_A_GPU * len(self.slots) + sum(g.watts for g in self.gpus.values())

    def left_by(self, fault: str) -> float:
        """The share of a speed that is left where it is worst."""
        return min(slot.left_by(fault) for slot in self.slots)

    def first_of(self, fault: str, after: float = -math.inf) -> float:
        planted = (each for slot in self.slots for each in slot.planted)
        return min((p.at for p in planted if p.fault == fault and p.at > after), default=math.inf)

    def begin_to_soak(self) -> None:
        """Only now is it known when a fault that counts from the soak's start will come."""
        for gpu in () if self._has_soaked else self.slots:
            late = [self.clock.elapsed + p.at for p in gpu.planted if p.fault == "dies_in_soak"]
            gpu.planted += [Planted("off_the_bus", 0, at) for at in late]
        self._has_soaked = True

    def pass_time_until(self, moment: float) -> None:
        if (seconds := moment - self.clock.elapsed) > 0:
            self.clock.elapsed = moment
            for gpu in self.gpus.values():
                gpu.pass_time(seconds)
                if gpu.is_crowded and not self.supply_lost_at and gpu.has("weak_supply"):
                    self.supply_lost_at = moment
            self._draws.append((moment, self.watts))

    def take_meter_readings(self) -> Message:
        """What its BMC has seen since this was last asked."""
        draws, self._draws = self._draws, []
        return {
            "draws": [*draws, (self.clock.elapsed, self.watts)],
            "inlet": self.inlet,
            "supply_lost_at": self.supply_lost_at,
        }


def _planted_in(slot: int, faults: list[Message]) -> list[Planted]:
    return [Planted(f["fault"], f["size"] or 0, f["at"]) for f in faults if slot in f["gpus"]]
