"""One simulated GPU: how it differs from its like, what is planted in it, and how hot it runs."""

from __future__ import annotations

import math
from typing import NamedTuple
from uuid import UUID

from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.clock import Clock
from pytest_burnin.simulation.hardware.planted import Planted, SimulatedPart
from pytest_burnin.simulation.hardware.systems import System

IDLE = 0.11  # of the power limit
DRAW_AT_THE_CAP = 0.95
FULL_WIDTH = 16

_SECONDS_TO_WARM = 6.0
_SPEED_LOST_FOR_EACH_DEGREE = 0.02
_MOST_SPEED_LOST = 0.6
_HEAT_LEFT_BY_SLOWING = 0.25
_LEFT_BY_THE_BRAKE = 0.5


class Surroundings(NamedTuple):
    """What the GPUs of one server share."""

    system: System
    clock: Clock
    inlet: float  # degrees
    pace: float  # about 1
    rack: str


class SimulatedGpu(SimulatedPart):
    def __init__(
        self, around: Surroundings, slot: int, chance: Chance, planted: list[Planted]
    ) -> None:
        super().__init__(planted, around.clock)
        self.system = system = around.system
        self.chance = chance
        self.slot = slot
        self.pci, self.module = system.addresses[slot], system.modules[slot]
        self.uuid = f"GPU-{UUID(int=chance.getrandbits(128))}"
        self.serial = f"165{chance.randrange(10**10):010}"
        self.draw = IDLE  # the share of its power limit that its work asks for
        self.is_crowded = False  # other servers are under load with its own
        self.rack = around.rack
        self._inlet = around.inlet
        self._compute_pace = around.pace + chance.spread(0.008)
        self._memory_pace = 1 + chance.spread(0.003)
        self._host_pace = 1 + chance.spread(0.006)
        self._nvlink_pace = 1 + chance.spread(0.004)
        at_the_rear = self.module > len(system.modules) / 2
        self._degrees_under_load = (
            system.degrees_under_load
            + system.degrees_at_the_rear * at_the_rear
            + chance.spread(0.6)
        )
        self._unchecked_temperature = self._inlet + IDLE * self._degrees_under_load

    def pass_time(self, seconds: float) -> None:
        hotter = self.size_of("hot") + self.is_crowded * self.size_of("poor_airflow")
        inlet = self._inlet + self.is_crowded * self.size_of("hot_aisle")
        settled = inlet + self.draw * (self._degrees_under_load + hotter)
        gap = settled - self._unchecked_temperature
        self._unchecked_temperature += gap * -math.expm1(-seconds / _SECONDS_TO_WARM)

    @property
    def excess_heat(self) -> float:
        """The degrees by which it would pass its limit, if it did not slow down."""
        return max(0, self._unchecked_temperature - self.system.hottest_operating)

    @property
    def temperature(self) -> float:
        return self._unchecked_temperature - (1 - _HEAT_LEFT_BY_SLOWING) * self.excess_heat

    @property
    def thermal_pace(self) -> float:
        return 1 - min(_MOST_SPEED_LOST, _SPEED_LOST_FOR_EACH_DEGREE * self.excess_heat)

    @property
    def is_braked(self) -> bool:
        if self.draw >= DRAW_AT_THE_CAP and self.has("power_brake"):
            return True
        return self.is_crowded and self.draw > IDLE and self.has("weak_feed")

    @property
    def throttle(self) -> float:
        """What heat and the power brake leave of its speed and its draw."""
        return self.thermal_pace * (_LEFT_BY_THE_BRAKE if self.is_braked else 1)

    @property
    def watts(self) -> float:
        return self.system.power_limit * self.draw * self.throttle

    @property
    def compute_pace(self) -> float:
        """Against a typical GPU's."""
        return self._compute_pace * self.throttle * self.left_by("slow")

    @property
    def memory_speed(self) -> float:
        return self.system.memory_speed * self._memory_pace * self.left_by("slow_memory")

    @property
    def pcie_width(self) -> int:
        return int(self.size_of("narrow_pcie")) or FULL_WIDTH

    @property
    def pcie_generation(self) -> int:
        return self.system.pcie_generation - self.has("slow_pcie")

    @property
    def host_speed(self) -> float:
        share = self.pcie_width / FULL_WIDTH / (2 if self.has("slow_pcie") else 1)
        return self.system.host_speed * self._host_pace * share

    @property
    def nvlinks_up(self) -> range:
        return range(self.system.nvlinks - int(self.size_of("nvlink_down")))

    @property
    def nvlink_pace(self) -> float:
        share_up = max(1, len(self.nvlinks_up)) / self.system.nvlinks
        return self._nvlink_pace * share_up * self.left_by("slow_nvlink")
