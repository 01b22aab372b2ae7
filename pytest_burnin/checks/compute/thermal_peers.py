"""Which GPUs a GPU's temperature can fairly be compared with. Rear modules do run hotter."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_burnin.diagnosis.telemetry.load_telemetry import Telemetry
from pytest_burnin.gates.evaluator import NO_PEERS
from pytest_burnin.results.faults import NotApplicable
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.spec.layer import Device
from pytest_burnin.targets.gpus import PerGpu

_DEGREES_BETWEEN_ROWS = 5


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
            else NotApplicable(NO_PEERS)
        )
    return readings


def above_peers(
    temperature: float,
    module: int | None,
    others: Sequence[tuple[int | None, float]],
    positions: Mapping[str, Sequence[int]],
) -> Reading:
    """`others` are the module and temperature of each other GPU of the model; at least one."""
    position = next((name for name, modules in positions.items() if module in modules), None)
    peers = [value for other, value in others if position and other in positions[position]]
    whom = f"the other {position} modules"
    if not peers:  # whichever row it is in, it should be no hotter than the rear one
        ranked = sorted((value for _, value in others), reverse=True)
        peers, whom = ranked[: max(1, len(ranked) // 2)], "the hotter half of the others"
    excess = temperature - statistics.median(peers)
    return Reading(excess, f"it reached {temperature:g} C, {excess:g} C above {whom}")


def rows_of(temperatures: Mapping[int, float]) -> dict[str, list[int]] | None:
    """A good server's modules as two equal rows, if its temperatures form two such groups."""
    ranked = sorted(temperatures, key=temperatures.__getitem__)
    half, odd = divmod(len(ranked), 2)
    if half < 2 or odd:
        return None
    gap = temperatures[ranked[half]] - temperatures[ranked[half - 1]]
    rows = {"front": sorted(ranked[:half]), "rear": sorted(ranked[half:])}
    return rows if gap >= _DEGREES_BETWEEN_ROWS else None
