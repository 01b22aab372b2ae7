"""The training replay."""

from __future__ import annotations

import functools
import hashlib
import math

from pytest_burnin.checks.training.divergence import (
    Parting,
    Run,
    Training,
    needs_another,
    sketched_steps,
)
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.hardware.server import CUDA, TORCH
from pytest_burnin.simulation.job import Job, Steps

SECONDS_PER_STEP = 0.1
_DRAW = 0.9
_ELEMENTS = 2**26
_ALWAYS_WRONG = ("stuck_bit", "wrong_rounding")


@functools.cache
def _digests(steps: int, *work: object) -> list[str]:
    text = hashlib.shake_128(repr(work).encode()).hexdigest(8 * steps)
    return [text[at : at + 16] for at in range(0, len(text), 16)]


@functools.cache
def _losses(steps: int) -> list[float | None]:
    return [round(1.5 + 6.8 / (1 + step / 20), 4) for step in range(steps)]


def _spoilers(job: Job, began: float, steps: int, flips: bool) -> list[tuple[int, str]]:
    """Each fault's first step, and what decides the bits from then on."""
    found = []
    for planted in job.gpu.planted:
        step = 1 + max(0, math.floor((planted.at - began) / SECONDS_PER_STEP))
        if step <= steps and planted.fault in _ALWAYS_WRONG:
            found.append((step, str(planted.fault)))
        elif step <= steps and planted.fault == "bit_flip" and flips:
            step += Chance.of(job.gpu.uuid, job.seed, "training").randrange(steps - step + 1)
            found.append((step, f"{job.gpu.uuid} {began}"))
    return sorted(found)


def train(job: Job, steps: int, repeat: bool) -> Steps[Training]:
    system = job.gpu.system
    work = f"torch {TORCH}, CUDA {CUDA}, {system.multiprocessors} SMs, {steps} steps"
    result, right = Training(work=work, runs=[], partings=[]), _digests(steps, work, job.seed)
    while not result["runs"] or ((repeat or job.ranks == 1) and needs_another(result["runs"])):
        began = job.now
        job.phase(f"run {len(result['runs']) + 1}")
        yield from job.work(steps * SECONDS_PER_STEP, _DRAW)
        job.phase(None)
        spoilers = _spoilers(job, began, steps, flips=not result["runs"])
        first = spoilers[0][0] if spoilers else steps + 1
        wrong = _digests(steps, work, job.seed, *spoilers)
        result["runs"].append(
            Run(
                digests=right[: first - 1] + wrong[first - 1 :],
                losses=_losses(steps),
                sketches=[[1e-6 * max(0, step + 1 - first)] for step in sketched_steps(steps)],
            )
        )
        if spoilers:
            parting = Parting(
                step=first, tensor="the forward output of layers.0.attention.qkv", measured=None
            )
            if job.ranks > 1:
                parting["measured"] = {
                    "against": right[first - 1],
                    "wrong": 1,
                    "elements": _ELEMENTS,
                    "gradient_error": 1e-4,
                }
            result["partings"].append(parting)
    return result
