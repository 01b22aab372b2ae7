"""Each GPU's speed at L11 or L12, by the limits with which L10 compares speeds."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from pytest_burnin.diagnosis.measurements import fleet_stats
from pytest_burnin.diagnosis.measurements.tflops import hungriest_type
from pytest_burnin.gates.evaluator import Evaluator, Value, peers_of
from pytest_burnin.results.common_cause import FLEET_SPEED
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Part, Reading
from pytest_burnin.spec.profile import GateSpec, Profile

SPEEDS = "tflops"  # recorded beside the gate


class SpeedLimits:
    def __init__(self, profile: Profile) -> None:
        self.name = f"compute.tflops.{hungriest_type(profile.device)}"
        own, among, whole = (
            gate if (gate := profile.gates.get(name)) and not gate.waived else None
            for name in (self.name, f"fleet.{self.name}", FLEET_SPEED)
        )
        # That gate's floors are for L10's longer load.
        floorless = own and own.model_copy(update={"min": None, "max": None})
        self.in_a_server = floorless if floorless and floorless.has_limit else None
        self.among_servers = own and among
        self._whole, self._healthy = whole, own.healthy if own else None

    @property
    def of_all(self) -> float | None:
        """The least that the servers' median may be."""
        most = self._whole.max if self._whole else None
        return None if most is None or not self._healthy else self._healthy * (1 - most / 100)

    def readings(
        self, gate: str, target: str, speeds: Mapping[Part, float], models: Mapping[Part, object]
    ) -> dict[Part, Reading]:
        """The misses of each GPU that has peers, and of the whole rack or cluster."""
        by_host: dict[str, list[Value]] = defaultdict(list)
        by_place: dict[object, dict[str, list[float]]] = defaultdict(dict)
        places = {part: (models.get(part), part.module or part.index) for part in speeds}
        for part, speed in speeds.items():
            what = self.name.rpartition(".")[2]
            by_host[part.host].append(Value(part, Reading(speed), what, models.get(part)))
            by_place[places[part]][part.host] = [speed]
        norms = {place: fleet_stats.norm_of(by_server) for place, by_server in by_place.items()}
        readings = {}
        for own in by_host.values():
            for value in own:
                compared: list[tuple[GateSpec, Value, list[float]]] = []
                if self.in_a_server and (peers := peers_of(value, own)):
                    compared.append((self.in_a_server, value, peers))
                if self.among_servers and (norm := norms[places[value.part]]):
                    below = norm.percent_below(self.name, value.reading.value, "TFLOP/s")
                    compared.append((self.among_servers, value._replace(reading=below), []))
                misses = [
                    replace(finding, signature=gate)
                    for spec, each, peers in compared
                    for finding in Evaluator(gate, spec, target).judge(each, peers).misses
                ]
                misses.sort(key=lambda finding: finding.severity != "fail")
                if compared:
                    readings[value.part] = Reading.of(misses[:1])
        medians = [statistics.median(v.reading.value for v in own) for own in by_host.values()]
        if medians and (slow := self._all_are_slow(medians)):
            readings[Part(target)] = Reading.of([Finding("error", gate, slow)])
        return readings

    def _all_are_slow(self, medians: list[float]) -> str | None:
        """The load is L10's, but shorter, which can only make a GPU look faster."""
        is_compared = len(medians) >= fleet_stats.LEAST_FOR_A_MEDIAN
        which, speed = ("median", statistics.median(medians))
        if not is_compared:
            which, speed = "slowest", min(medians)
        if not self._healthy or speed >= (self.of_all or 0):
            return None
        norm = fleet_stats.Norm(speed, len(medians))
        return norm.below_healthy(self.name, self._healthy, "TFLOP/s", which).explanation
