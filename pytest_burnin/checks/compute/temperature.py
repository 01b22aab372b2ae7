"""Temperature and power, as the monitor saw them during a load."""

from __future__ import annotations

from typing import Any

from pytest_burnin.checks.compute.thermal_peers import above_peers
from pytest_burnin.diagnosis.telemetry.load_telemetry import Telemetry
from pytest_burnin.results.faults import NotApplicable
from pytest_burnin.results.records import Unmeasured
from pytest_burnin.spec.layer import Device
from pytest_burnin.targets.gpus import PerGpu


def degrees_above_peers(telemetry: PerGpu[Telemetry], device: Device) -> PerGpu[Any]:
    readings: PerGpu[Any] = telemetry.map(lambda seen: seen.highest("temperature"))
    known = {g: t for g, t in readings.without_faults().items() if not isinstance(t, Unmeasured)}
    for gpu, temperature in known.items():
        if device.positions and not any(gpu.module in row for row in device.positions.values()):
            readings[gpu] = Unmeasured(f"device.positions does not list its module, {gpu.module}")
            continue
        others = [(g.module, t) for g, t in known.items() if g != gpu and g.model == gpu.model]
        readings[gpu] = (
            above_peers(temperature, gpu.module, others, device.positions or {})
            if others
            else NotApplicable("no like part to compare with")
        )
    return readings
