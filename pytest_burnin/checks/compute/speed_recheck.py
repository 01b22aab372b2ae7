"""Each GPU's speed at a later level, held against its like and a healthy one, as at L10."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Any

from pytest_burnin.checks.power.power_steps import hungriest_type
from pytest_burnin.checks.power.rack_load import tflops_of, wrong_matmuls
from pytest_burnin.diagnosis.measurements import limits
from pytest_burnin.diagnosis.measurements.fleet_stats import LEAST_FOR_A_MEDIAN, Norm, norm_of
from pytest_burnin.diagnosis.telemetry.load_telemetry import Telemetry
from pytest_burnin.results.faults import Fault, Finding, NotApplicable
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Limit, Reading, Unmeasured
from pytest_burnin.results.shipped import FLEET_SPEED
from pytest_burnin.spec.profile import GateSpec
from pytest_burnin.targets.gpus import Gpu, LoadResults
from pytest_burnin.targets.group.fixtures import Group

_THROTTLED = NotApplicable("heat or the power brake slowed it, which other gates judge")
_NO_PEERS = NotApplicable("no like part to compare with")


def _place(gpu: Gpu) -> object:
    return gpu.model, gpu.module or gpu.index


def _was_throttled(seen: object) -> bool:
    readings = (seen.power_brake(), seen.thermal_slowdown()) if isinstance(seen, Telemetry) else ()
    return any(isinstance(each, Reading) and each.value for each in readings)


class SpeedRecheck:
    """Judges what `HOLD_AND_STEP` gave. Its misses have this `signature`."""

    def __init__(self, group: Group, signature: str) -> None:
        self._group, self._signature = group, signature
        self._type = hungriest_type(group.profile.device)
        own, fleet = (
            gate if gate and not gate.waived else None
            for prefix in ("", "fleet.")
            for gate in [group.profile.gates.get(f"{prefix}compute.tflops.{self._type}")]
        )
        self._in_a_server = self._margin(own, "below_peers")
        self._among_servers = self._margin(own and fleet, "max")
        self._healthy = own.healthy if own else None
        self._of_all = self._margin(group.profile.gates.get(FLEET_SPEED), "max")
        if not (self._in_a_server or self._among_servers):
            raise NotApplicable(f"L10 does not compare speeds in {self._type}")

    @staticmethod
    def _margin(gate: GateSpec | None, key: str) -> Limit | None:
        if not gate or gate.waived or (percent := getattr(gate, key)) is None:
            return None
        is_lenient = key in gate.limit.provisional or gate.on_miss == "error"
        return Limit(below_peers=percent, provisional=("below_peers",) * is_lenient)

    def misses_or_wrong_matmuls(self, results: LoadResults) -> dict[Gpu | None, Any]:
        """For a load whose matmuls no other gate judges."""
        readings = self.misses(results)
        for gpu, result in results.without_faults().items():
            if (wrong := wrong_matmuls([result])).value:
                finding = Finding("fail", "rack.load.errors", wrong.explanation)
                readings[gpu] = Reading.of([finding])
        return readings

    def misses(self, results: LoadResults) -> dict[Gpu | None, Any]:
        readings: dict[Gpu | None, Any] = {}
        by_host: dict[str, dict[Gpu, float]] = defaultdict(dict)
        by_place: dict[object, dict[str, list[float]]] = defaultdict(dict)
        for gpu, result in results.items():
            if isinstance(result, Fault):
                readings[gpu] = result
            elif _was_throttled(results.telemetry.get(gpu)):
                readings[gpu] = _THROTTLED
            elif tflops := tflops_of(result):
                by_host[gpu.host][gpu], by_place[_place(gpu)][gpu.host] = tflops, [tflops]
            else:
                readings[gpu] = Unmeasured("the load was too short to time; lengthen rack_alone")
        norms = {place: norm_of(by_server) for place, by_server in by_place.items()}
        for speeds in by_host.values():
            readings |= {gpu: self._judge(gpu, speeds, norms[_place(gpu)]) for gpu in speeds}
        medians = [statistics.median(speeds.values()) for speeds in by_host.values()]
        if medians and (finding := self._all_are_slow(medians)):
            readings[None] = Reading.of([finding])
        return readings

    def _all_are_slow(self, medians: list[float]) -> Finding | None:
        """The load is L10's, but shorter, which can only flatter a GPU."""
        is_compared = len(medians) >= LEAST_FOR_A_MEDIAN
        speed, healthy = statistics.median(medians) if is_compared else min(medians), self._healthy
        if not (healthy and self._of_all and limits.judge(speed, [healthy], self._of_all, "", "")):
            return None
        return Finding(
            "error",
            self._signature,
            f"the {'median' if is_compared else 'slowest'} of {counted(len(medians), 'server')} "
            f"ran {number(speed)} TFLOP/s {self._type}, "
            f"{number(100 * (healthy - speed) / healthy)}% below the {number(healthy)} of a "
            "healthy one; no server is blamed, so look at power, cooling and settings",
        )

    def _judge(self, gpu: Gpu, speeds: dict[Gpu, float], norm: Norm | None) -> Any:
        others = [
            value for each, value in speeds.items() if each != gpu and each.model == gpu.model
        ]
        standards = []
        if others and self._in_a_server:
            standards += [(self._in_a_server, statistics.median(others), "its server's other GPUs")]
        if norm and self._among_servers:
            where = f"its place in {norm.servers:,} like servers"
            standards += [(self._among_servers, norm.median, where)]
        findings = [
            Finding(
                "error" if miss.provisional else "fail",
                self._signature,
                f"it ran {number(speeds[gpu])} TFLOP/s {self._type}, "
                f"{number(100 * (median - speeds[gpu]) / median)}% below the median of "
                f"{number(median)} for {where}; L10 allows {number(limit.below_peers or 0)}%",
            )
            for limit, median, where in standards
            if (miss := limits.judge(speeds[gpu], [median], limit, "", ""))
        ]
        findings.sort(key=lambda finding: finding.severity != "fail")
        return Reading.of(findings[:1]) if standards else _NO_PEERS
