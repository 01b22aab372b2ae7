"""All of a server's GPUs, stepped between idle and full load together."""

from __future__ import annotations

from pytest_burnin.diagnosis.measurements.mismatches import Matmuls, describe_mismatch
from pytest_burnin.results.records import Reading
from pytest_burnin.spec.layer import Device

_HUNGRIEST_FIRST = ("bf16", "fp16", "tf32", "fp8", "int8", "fp32", "fp64")


def hungriest_type(device: Device) -> str:
    return next(name for name in _HUNGRIEST_FIRST if name in (device.types or ()))


def wrong_in_the_steps(result: Matmuls) -> Reading:
    """The matmuls that were wrong, from what `STEP_POWER` gave on one GPU."""
    if not (wrong := sum(result["wrong"].values())):
        return Reading(0)
    return Reading(wrong, f"under power steps, {describe_mismatch(result['mismatches'][0])}")
