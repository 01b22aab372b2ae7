"""The workload behind a rack's `test_power.py`."""

from __future__ import annotations

import math
import time
from typing import Any

import torch

from pytest_burnin.checks.compute.workload import (
    KNOWN_ANSWER_LIFE_SECONDS,
    ROUND_SECONDS,
    take_steps,
)
from pytest_burnin.workloads.number_types import NUMBER_TYPES
from pytest_burnin.workloads.reporter import Reporter
from pytest_burnin.workloads.shapes import shape_for
from pytest_burnin.workloads.verified_load import VerifiedLoad


def hold_and_step(
    device: str,
    seed: int,
    report: Reporter,
    type_name: str,
    window: float,
    hold: float,
    steps: float = 0,
    step: float = 0,
    stagger: float | None = None,
) -> dict[str, Any]:
    """Full load for `hold` seconds, then on and off for `steps`. Times are `time.monotonic()`."""
    on, number_type = torch.device(device), NUMBER_TYPES[type_name]
    shape = shape_for(type_name, on)
    load = VerifiedLoad(number_type, shape, on, seed, window, report, "rack.load.errors")
    load.renew_known_answers()
    report.wait_for_others()
    began = renewed = time.monotonic()
    report.phase("hold")
    rounds = math.ceil(hold / ROUND_SECONDS)
    for done in range(1, rounds + 1):
        if time.monotonic() - renewed >= KNOWN_ANSWER_LIFE_SECONDS:
            load.renew_known_answers()
            renewed = time.monotonic()
        load.run_round(began + hold * done / rounds - time.monotonic())  # so that all end together
    ended = time.monotonic()
    report.phase(None)
    edges = take_steps(load, report, steps, step, stagger) if steps else []
    result = load.finish()
    return {
        "wrong": result["wrong"],
        "checked": result["checked"],
        "mismatches": result["mismatches"],
        "windows": [each for each in result["windows"] if not steps or each.ended <= ended - began],
        "hold": [began, ended],
        "edges": edges,
        "ended": time.monotonic(),
    }
