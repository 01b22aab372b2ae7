"""Fans and leak detectors, which any chassis of a Redfish service may hold."""

from __future__ import annotations

import time

from pytest_burnin.formats import bmc, redfish
from pytest_burnin.formats.bmc import Fan, LeakDetector
from pytest_burnin.formats.redfish import Resource, link, objects, text
from pytest_burnin.probes.bmc.access import ResourceProblem
from pytest_burnin.probes.bmc.walk import Walk
from pytest_burnin.results.faults import CannotJudge

_SECONDS_BETWEEN_SEARCHES = 300


def fans_of(walk: Walk, all_chassis: str) -> list[Fan]:
    """The fans that the BMC lists or, if it lists none, its fan sensors."""
    chassis = walk.members(all_chassis, lambda each: not redfish.is_named_as_a_part(each))
    listed: list[Resource] = []
    for each in chassis:
        current = walk.members(link(walk.glance(link(each, "ThermalSubsystem")), "Fans"))
        known = set(map(link, listed)) - {""}  # a board may list its chassis's fans again
        own = current or objects(walk.get(link(each, "Thermal")), "Fans")
        listed += [fan for fan in own if link(fan) not in known]
    if found := redfish.fans(listed):
        return found
    sensors = {url: name for each in chassis for url, name in walk.sensors(each).items()}
    for url, name in sensors.items():
        sensor = walk.glance(url)
        if redfish.is_a_fan(sensor) or (not sensor and "fan" in name.lower()):
            listed.append(sensor | {"Name": name})
    return redfish.fans(listed)


class LeakDetectors:
    """Finding them takes some requests for each chassis, and reading them one for each."""

    def __init__(self, walk: Walk, all_chassis: str) -> None:
        self._names: dict[str, str] = {}  # by link
        self._problem: CannotJudge | None = None
        self._searched = time.monotonic()
        listed = walk.listed(all_chassis) if walk.get(all_chassis) else []
        for search in (_detectors_in, _sensors_in):
            for chassis in listed:
                try:
                    self._names |= search(walk, walk.whole(chassis))
                except ResourceProblem as problem:
                    self._problem = problem
            if self._names:
                break

    @property
    def is_stale(self) -> bool:
        """A chassis that was not listed, or could not be searched, may have come up since."""
        may_have_more = bool(self._problem) or not self._names
        return may_have_more and time.monotonic() - self._searched > _SECONDS_BETWEEN_SEARCHES

    def read(self, walk: Walk) -> list[LeakDetector]:
        if self._problem and not self._names:
            raise CannotJudge(str(self._problem), signature=self._problem.findings[0].signature)
        named = zip(bmc.told_apart(self._names.values()), self._names, strict=True)
        found = (redfish.leak_detector(name, walk.glance(url)) for name, url in named)
        return [each for each in found if each]


def _detectors_in(walk: Walk, chassis: Resource) -> dict[str, str]:
    detection = walk.get(link(walk.get(link(chassis, "ThermalSubsystem")), "LeakDetection"))
    # The schema has moved the collection from the thermal subsystem to the chassis.
    url = link(chassis, "LeakDetectors") or link(detection, "LeakDetectors")
    links = [link(each) for each in walk.listed(url)] if url else []
    grouped = (d for g in objects(detection, "LeakDetectorGroups") for d in objects(g, "Detectors"))
    links = links or [text(detector, "DataSourceUri") for detector in grouped]
    return {each: redfish.last_part(each) for each in links if each}


def _sensors_in(walk: Walk, chassis: Resource) -> dict[str, str]:
    return {url: name for url, name in walk.sensors(chassis).items() if bmc.is_of_leaks(name)}
