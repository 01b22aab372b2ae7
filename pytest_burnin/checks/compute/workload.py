"""The workloads behind `test_compute.py` and `test_power_steps.py`."""

from __future__ import annotations

import itertools
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_burnin.diagnosis.measurements.mismatches import Mismatch
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import software
from pytest_burnin.workloads.number_types import NUMBER_TYPES, select_arithmetic
from pytest_burnin.workloads.reporter import Reporter
from pytest_burnin.workloads.shapes import shape_for
from pytest_burnin.workloads.verified_load import VerifiedLoad, mismatch_of, random_problems

ROUND_SECONDS = 15.0
# The device idles while the host proves a known answer, so they are renewed seldom.
KNOWN_ANSWER_LIFE_SECONDS = 600.0
# Long steps take a supply through its whole range, and short ones outrun its regulation.
_STEP_SHARES = (1, 1 / 8, 1 / 8, 1 / 8, 1 / 8)


def burn(
    device: str, seed: int, report: Reporter, types: list[str], seconds: float, window: float
) -> dict[str, Any]:
    """Load the device for `seconds` in each type."""
    results = {}
    for name in types:
        report.progress(f"{name} starting")
        results[name] = _burn_type(name, torch.device(device), seed, report, seconds, window)
        torch.cuda.empty_cache()
        report.finished(name, results[name])
    return results


def _burn_type(
    name: str, device: torch.device, seed: int, report: Reporter, seconds: float, window: float
) -> dict[str, Any]:
    load = VerifiedLoad(NUMBER_TYPES[name], shape_for(name, device), device, seed, window, report)
    rounds = max(2, math.ceil(seconds / ROUND_SECONDS))
    renew_at = -math.inf
    for _ in range(rounds):
        if time.monotonic() >= renew_at:
            load.renew_known_answers()
            renew_at = time.monotonic() + KNOWN_ANSWER_LIFE_SECONDS
        report.phase(name)
        load.run_round(seconds / rounds)
    result = load.finish()
    report.phase(None)
    return {**result, "software": software(device)}


def step_power(
    device: str,
    seed: int,
    report: Reporter,
    type_name: str,
    seconds: float,
    step: float,
    stagger: float | None = None,
) -> dict[str, Any]:
    """Full load, then idle, on a timetable that every device shares."""
    on, number_type = torch.device(device), NUMBER_TYPES[type_name]
    shape = shape_for(type_name, on)
    load = VerifiedLoad(number_type, shape, on, seed, step / 2, report, "steps.errors")
    load.renew_known_answers()
    take_steps(load, report, seconds, step, stagger)
    return load.finish()


def take_steps(
    load: VerifiedLoad, report: Reporter, seconds: float, step: float, stagger: float | None
) -> list[float]:
    """Returns the moments at which the load came on."""
    edges = []
    load.begin_round()
    edge = start = _wait_for_turn(report, 2 * sum(_STEP_SHARES) * step, stagger)
    report.phase("steps")
    for share in itertools.cycle(_STEP_SHARES):
        edges.append(time.monotonic())
        load.repeat_for(edge + share * step - time.monotonic())
        edge += 2 * share * step
        while (left := edge - time.monotonic()) > 0:
            report.progress("idle between steps")
            time.sleep(min(left, 1))
        if edge >= start + seconds:
            break
    report.phase(None)
    load.end_round()
    return edges


def _wait_for_turn(report: Reporter, cycle: float, stagger: float | None) -> float:
    """By the wall clock, the only one that servers share, so that their edges never add up."""
    ready = report.wait_for_others()
    if stagger is None:
        return ready
    wall_time = time.time() - (time.monotonic() - ready)
    turn = ready + (stagger * cycle - wall_time) % cycle
    while (left := turn - time.monotonic()) > 0:
        report.progress("waiting for its turn to step")
        time.sleep(min(left, 1))
    return report.wait_for_others()


def _voted_product(device: str, seed: int, type_name: str, round_index: int) -> bits.Bits:
    number_type, on = NUMBER_TYPES[type_name], torch.device(device)
    select_arithmetic(number_type)
    problems = random_problems(number_type, shape_for(type_name, on), seed, round_index, on)
    return bits.bits_of(problems[0].reference)


def save_product(device: str, seed: int, scratch: str, type_name: str, round_index: int) -> None:
    """Leave a round's product for `compare_product` to read on another device."""
    np.save(Path(scratch, "voted.npy"), _voted_product(device, seed, type_name, round_index))


def compare_product(
    device: str, seed: int, scratch: str, type_name: str, round_index: int
) -> Mismatch:
    """Find the elements behind a lost vote, which a digest alone cannot show."""
    expected = np.load(Path(scratch, "voted.npy"))
    actual = _voted_product(device, seed, type_name, round_index)
    return mismatch_of(bits.difference(expected, actual), "vote", type_name, seed, round_index)
