"""What a rack's BMCs, feeds and switches would answer. They are asked from the rack's worker."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from pytest_burnin.formats.bmc import Event, Firmware, Readings, Supply
from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.clock import Clock
from pytest_burnin.simulation.systems import System

SWITCH_VERSION = "31.2014.2036"

_SUPPLIES = [Supply(f"PSU{number}", True, "Enabled, OK") for number in range(1, 7)]
_WEAK = 2  # which of them
_FAILED = Supply(_SUPPLIES[_WEAK].name, False, "UnavailableOffline, Critical")
_WATTS_FOR_A_DEGREE = 4000  # some exhaust comes round to the front


class ModelledBmc:
    """It tells what its server's agent has metered, as of the site's clock."""

    address = "simulated"

    def __init__(self, system: System, clock: Clock) -> None:
        self._has_supplies = not system.rack_speed  # trays are fed by the rack's shelves
        self._clock = clock
        self._draws: list[tuple[float, float]] = [(0, 0)]  # until when, and how many watts
        self._inlet = 0.0
        self._supply_lost_at: float | None = None

    def take(self, metered: Message) -> None:
        recent = [draw for draw in self._draws if draw[0] >= self._clock.elapsed]
        self._draws = [*recent, *map(tuple, metered["draws"])]
        self._inlet, self._supply_lost_at = metered["inlet"], metered["supply_lost_at"]

    @property
    def seen_until(self) -> float:
        return self._draws[-1][0]

    @property
    def watts(self) -> float:
        # The last is the idle draw, which holds from then on.
        is_past = self._clock.elapsed >= self.seen_until
        return self._draws[-1 if is_past else bisect_left(self._draws, (self._clock.elapsed,))][1]

    @property
    def _has_lost_a_supply(self) -> bool:
        lost_at = self._supply_lost_at
        return self._has_supplies and lost_at is not None and lost_at <= self._clock.elapsed

    def readings(self) -> Readings:
        watts, supplies = self.watts, list(_SUPPLIES)
        inlet = round(self._inlet + watts / _WATTS_FOR_A_DEGREE, 1)
        if not self._has_supplies:
            return Readings(round(watts), inlet, None, {"supplies": "It lists no supplies."})
        if self._has_lost_a_supply:
            supplies[_WEAK] = _FAILED
        return Readings(round(watts), inlet, supplies, {})

    def events(self) -> list[Event]:
        log = [Event("1", "ok", "System boot initiated by power up")]
        failure = Event("2", "critical", f"Power supply {_FAILED.name}: failure detected")
        return [*log, failure] if self._has_lost_a_supply else log

    def firmware(self) -> list[Firmware]:
        return [
            Firmware("BMC", "bmc", "24.09.17"),
            Firmware("HGX_FW_NVSwitch_0", "nvswitch", "96.10.57.00.01"),
        ]

    def log_in(self) -> None:
        """It needs no password."""

    def close(self) -> None:
        """It holds no connection."""


class ModelledFeed:
    """One of `feeds` that share a rack's draw evenly."""

    def __init__(self, bmcs: Iterable[ModelledBmc], feeds: int) -> None:
        self._watts = sum(bmc.watts for bmc in bmcs) / feeds

    def rack_watts(self) -> float:
        return round(self._watts)
