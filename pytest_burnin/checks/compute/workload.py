"""The workloads behind `test_compute.py`."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch

from pytest_burnin.checks.compute.declaration import ROUND_SECONDS, Burnt
from pytest_burnin.diagnosis.measurements.mismatches import Mismatch
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import software
from pytest_burnin.workloads.number_types import NUMBER_TYPES, select_arithmetic, shape_for
from pytest_burnin.workloads.reporter import Reporter
from pytest_burnin.workloads.verified_load import VerifiedLoad, mismatch_of, random_problems


def burn(
    device: str, seed: int, report: Reporter, types: list[str], seconds: float, window: float
) -> dict[str, Burnt]:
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
) -> Burnt:
    load = VerifiedLoad(NUMBER_TYPES[name], shape_for(name, device), device, seed, window, report)
    rounds = max(2, math.ceil(seconds / ROUND_SECONDS))
    for _ in range(rounds):
        load.renew_known_answers()
        report.phase(name)
        load.run_round(seconds / rounds)
    result = load.finish()
    report.phase(None)
    return {**result, "software": software(device)}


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
