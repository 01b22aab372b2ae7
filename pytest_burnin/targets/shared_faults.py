"""A fault that many GPUs show alike is the server's, and condemns none of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pytest_burnin.results.records import Reading
from pytest_burnin.targets.gpus import PerGpu

SWITCHES = "the NVSwitches and the baseboard"
SUPPLIES = "the power supplies"
COOLING = "the fans, the coolant and the room"

_LEAST_IN_A_ROW = 3


def as_one_if_shared(readings: PerGpu[Any], suspects: str) -> Any:
    """`readings` count something that should be zero."""
    counted = {gpu: r for gpu, r in readings.items() if isinstance(r, Reading) and r.value}
    is_all = len(counted) >= max(2, len(readings))
    # Poor airflow slows the rear row first.
    is_a_row = suspects == COOLING and len(counted) >= max(_LEAST_IN_A_ROW, len(readings) / 2)
    if not (is_all or is_a_row) or not all(isinstance(r, Reading) for r in readings.values()):
        return readings
    gpu, worst = max(counted.items(), key=lambda item: item[1].value)
    kinds = {frozenset(f.signature for f in reading.findings) for reading in counted.values()}
    if len(kinds) > 1 or any(2 * reading.value < worst.value for reading in counted.values()):
        return readings  # one stands out
    which = "all" if is_all else f"{len(counted)} of its"
    opening = (
        f"{which} {len(readings)} GPUs show this, so the part is not isolated; "
        f"look at {suspects} first. {gpu.name}: "
    )
    findings = tuple(replace(f, message=opening + f.message) for f in worst.findings)
    return Reading(worst.value, opening + worst.explanation, findings)
