"""All of a server's GPUs, stepped between idle and full load together."""

from __future__ import annotations

from typing import Any

from pytest_burnin.diagnosis.measurements.mismatches import describe_mismatch
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.spec.layer import Device
from pytest_burnin.targets.gpus import Gpus, PerGpu
from pytest_burnin.targets.workload_run import SET_UP_SECONDS

_HUNGRIEST_FIRST = ("bf16", "fp16", "tf32", "fp8", "int8", "fp32", "fp64")


def hungriest_type(device: Device) -> str:
    return next(name for name in _HUNGRIEST_FIRST if name in (device.types or ()))


class PowerSteps:
    def __init__(self, gpus: Gpus) -> None:
        durations = gpus.access.durations
        self._results, self.watched = gpus.load(
            "pytest_burnin.checks.compute.workload:step_power",
            {
                "type_name": hungriest_type(gpus.access.device),
                "seconds": durations.power_steps,
                "step": durations.power_step,
                "stagger": gpus.access.stagger,
            },
            timeout=durations.power_steps + 5 * durations.power_step + SET_UP_SECONDS,
            hang_after=durations.hang_after,
        )

    @property
    def wrong(self) -> PerGpu[Reading]:
        return self._results.map(_wrong_products)

    @property
    def swing(self) -> PerGpu[Reading | Unmeasured]:
        return self.watched.map(lambda seen: seen.power_swing("steps"))


def _wrong_products(result: dict[str, Any]) -> Reading:
    if not (wrong := sum(result["wrong"].values())):
        return Reading(0)
    return Reading(wrong, f"under power steps, {describe_mismatch(result['mismatches'][0])}")
