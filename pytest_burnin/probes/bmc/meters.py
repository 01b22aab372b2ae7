"""One chassis's draw, inlet and PSUs: where Redfish keeps them, and what they read now."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pytest_burnin.formats import bmc, redfish
from pytest_burnin.formats.bmc import ABSENT, Readings, Supply
from pytest_burnin.formats.redfish import Resource, link, text
from pytest_burnin.probes.bmc.access import ResourceProblem
from pytest_burnin.probes.bmc.walk import Walk

_SECONDS_BETWEEN_SEARCHES = 60
_MOST_SENSORS = 4
_OF_A_SUPPLY = re.compile(r"(?i)status|pwr|power|pout")
WHAT = {
    "watts": "the server's power draw",
    "inlet": "an inlet temperature",
    "supplies": "the state of any power supply",
}

_Value = TypeVar("_Value")


class Meters:
    def __init__(self, walk: Walk, chassis: Resource) -> None:
        self._chassis = chassis
        self._problems: dict[str, str] = {}
        self._best_inlet = bmc.OWN_INLET + 2
        self._supplies_at = ""  # fixed once known, since the schemas name a PSU differently
        self._supplies_seen: dict[str, None] = {}
        self._search(walk)

    def _search(self, walk: Walk) -> None:
        """For each quantity the places to try, the current schemas first."""
        chassis = self._chassis
        thermal = walk.glance(link(chassis, "ThermalSubsystem"))
        power = walk.glance(link(chassis, "PowerSubsystem"))
        try:
            names = walk.sensors(chassis)
        except ResourceProblem:
            names = {}
        self._sensors = names
        self._supply_sensors: dict[str, list[str]] = {}
        # OpenBMC puts the kind of reading before a sensor's name.
        totals = [u for u, n in names.items() if bmc.is_total_power(n.removeprefix("power_"))]
        ranks = {u: rank for u, n in names.items() if (rank := bmc.inlet_rank(n)) is not None}
        inlets = sorted(ranks, key=ranks.__getitem__)[:_MOST_SENSORS]
        places = {
            "watts": [link(chassis, "EnvironmentMetrics"), link(chassis, "Power"), *totals],
            "inlet": [link(thermal, "ThermalMetrics"), link(chassis, "Thermal"), *inlets],
            "supplies": [link(power, "PowerSupplies"), link(chassis, "Power")],
        }
        self.places = {quantity: list(filter(None, urls)) for quantity, urls in places.items()}
        self._searched = time.monotonic()

    def read(self, walk: Walk) -> Readings:
        self._problems = {}
        watts, inlet, supplies = self.watts(walk), self._inlet(walk), self._supplies(walk)
        unread = {
            quantity: self._problems.get(quantity, f"It does not report {what} through Redfish.")
            for (quantity, what), value in zip(WHAT.items(), (watts, inlet, supplies), strict=True)
            if value is None
        }
        if unread and time.monotonic() - self._searched > _SECONDS_BETWEEN_SEARCHES:
            self._search(walk)  # it may have been starting up
        return Readings(watts, inlet, supplies, unread)

    def _each(self, quantity: str, read: Callable[[str], _Value]) -> Iterator[tuple[str, _Value]]:
        for url in list(self.places[quantity]):
            try:
                yield url, read(url)
            except ResourceProblem as problem:
                self._problems[quantity] = str(problem)

    def _try_first(self, quantity: str, url: str) -> None:
        self.places[quantity].sort(key=lambda other: other != url)

    def watts(self, walk: Walk) -> float | None:
        for url, watts in self._each("watts", lambda url: redfish.watts(walk.get(url))):
            if watts and watts > 0:  # what is switched on draws something
                self._try_first("watts", url)
                return watts
        return None

    def _inlet(self, walk: Walk) -> float | None:
        def read(url: str) -> bmc.Inlet | None:
            return bmc.inlet(redfish.temperatures(walk.get(url)))

        found = []
        for url, inlet in self._each("inlet", read):
            if inlet:
                self._best_inlet = min(self._best_inlet, max(inlet.rank, bmc.OWN_INLET))
                if inlet.celsius and inlet.rank <= bmc.OWN_INLET:
                    self._try_first("inlet", url)
                    return inlet.celsius
                found.append(inlet)
        if "inlet" in self._problems:  # the server's own may be in what could not be read
            return None
        read_now = [i.celsius for i in found if i.celsius and i.rank <= self._best_inlet]
        return max(read_now, default=None)

    def _supplies(self, walk: Walk) -> list[Supply] | None:
        def read(url: str) -> list[Supply] | None:
            if self._supplies_at not in ("", url):
                return None
            is_old = url == link(self._chassis, "Power")
            listed = (
                redfish.objects(walk.get(url), "PowerSupplies") if is_old else walk.members(url)
            )
            return redfish.supplies(listed, lambda each: self._sensors_of(walk, each)) or None

        unknown = None
        for url, supplies in self._each("supplies", read):
            if supplies and (self._supplies_at or any(s.working is not None for s in supplies)):
                self._supplies_at = url
                listed = {supply.name: supply for supply in supplies}
                self._supplies_seen |= dict.fromkeys(listed)
                return [listed.get(n, Supply(n, False, ABSENT)) for n in self._supplies_seen]
            unknown = unknown or supplies
        return unknown

    def _sensors_of(self, walk: Walk, supply: Resource) -> list[Resource]:
        """A PSU's power and status sensors: those in its metrics, or that bear its name."""
        name = text(supply, "Id") or text(supply, "Name")
        if not self._supply_sensors.get(name):
            metrics = link(supply, "Metrics")
            source = text(walk.glance(metrics), "OutputPowerWatts", "DataSourceUri") or metrics
            own = re.compile(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![0-9])")
            named = [
                url
                for url, sensor in self._sensors.items()
                if bmc.is_of_a_supply(name) and own.search(sensor) and _OF_A_SUPPLY.search(sensor)
            ]
            self._supply_sensors[name] = list(filter(None, dict.fromkeys([source, *named])))
        return list(filter(None, map(walk.glance, self._supply_sensors[name])))
