"""All of a server's GPUs, stepped between idle and full load together."""

from __future__ import annotations

from pytest_burnin.diagnosis.measurements.mismatches import Matmuls, describe_mismatch
from pytest_burnin.results.records import Reading


def wrong_in_the_steps(result: Matmuls) -> Reading:
    """The matmuls that were wrong, from what `STEP_POWER` gave on one GPU."""
    if not (wrong := sum(result["wrong"].values())):
        return Reading(0)
    return Reading(wrong, f"under power steps, {describe_mismatch(result['mismatches'][0])}")
