"""Copies to and from the host, copies between GPUs, and the all-reduce."""

from __future__ import annotations

import itertools
from typing import Any

from pytest_burnin.simulation.hardware.gpu import ModelledGpu
from pytest_burnin.simulation.job import Job, Steps

_HOST_COPY_BYTES, _PAIR_COPY_BYTES, _SUM_BYTES = 2**28, 2**30, 2**33
_DRAW_OF_COPIES, _DRAW_OF_SUMS = 0.2, 0.35


def _measured(job: Job, speed: float) -> float:
    return speed * (1 + job.gpu.chance.jitter(0.003))


def _route(speed: float, seconds: float, each_bytes: int) -> dict[str, Any]:
    copies = 1 + int(speed * 1e9 * seconds / each_bytes)
    return {"copies": copies, "wrong": 0, "lost": 0, "speed": speed, "damage": None}


def host_copies(job: Job, seconds: float) -> Steps[dict[str, Any]]:
    def speed() -> float:
        return _measured(job, job.gpu.host_speed)

    job.phase("host copies")
    yield from job.work(seconds, _DRAW_OF_COPIES, speed, "GB/s")
    job.phase(None)
    there, back = (_route(speed(), seconds / 2, _HOST_COPY_BYTES) for _ in range(2))
    if job.gpu.has("corrupt_copies"):
        there |= {"wrong": 1, "damage": "1 word differed, in bit 0x400"}
    return {"host_to_gpu": there, "gpu_to_host": back}


def pair_copies(job: Job, seconds: float) -> Steps[list[dict[str, Any]] | None]:
    def speed(*gpus: ModelledGpu) -> float:
        return _measured(job, job.gpu.system.pair_speed * min(gpu.nvlink_pace for gpu in gpus))

    pairs = list(itertools.permutations(job.visible, 2))
    if job.rank or not pairs:
        return None
    job.phase("pair copies")
    yield from job.work(seconds * len(pairs), _DRAW_OF_COPIES, lambda: speed(*job.visible), "GB/s")
    return [
        {"from": a.uuid, "to": b.uuid, "direct": True}
        | _route(speed(a, b), seconds, _PAIR_COPY_BYTES)
        for a, b in pairs
    ]


def all_reduce(job: Job, seconds: float, meeting: str) -> Steps[dict[str, Any]]:
    def speed() -> float:
        slowest = min(gpu.nvlink_pace for gpu in job.visible)
        return _measured(job, job.gpu.system.all_reduce_speed * slowest)

    job.phase("all-reduce")
    yield from job.work(seconds, _DRAW_OF_SUMS, speed, "GB/s")
    sums = 1 + int(speed() * 1e9 * seconds / (2 * _SUM_BYTES))
    return {"sums": sums, "damage": None, "bytes": _SUM_BYTES, "speed": speed()}
