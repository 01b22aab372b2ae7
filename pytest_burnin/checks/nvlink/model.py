"""Simulated copies between GPUs, and the all-reduce among them."""

from __future__ import annotations

import itertools

from pytest_burnin.checks.collectives.model import DRAW_OF_SUMS
from pytest_burnin.checks.nvlink.declaration import PAIR_COPY_BYTES, PairRoute, Sums
from pytest_burnin.checks.pcie.model import DRAW_OF_COPIES, measured, route
from pytest_burnin.diagnosis.measurements.bandwidth_limits import ALL_REDUCE_BYTES
from pytest_burnin.simulation.hardware.gpu import SimulatedGpu
from pytest_burnin.simulation.job import Job, Steps, paced


@paced(seconds=lambda given, gpus: given["seconds"] * gpus * (gpus - 1))
def pair_copies(job: Job, seconds: float) -> Steps[list[PairRoute] | None]:
    def speed(*gpus: SimulatedGpu) -> float:
        return measured(job, job.gpu.system.pair_speed * min(gpu.nvlink_pace for gpu in gpus))

    pairs = list(itertools.permutations(job.visible, 2))
    if job.rank or not pairs:
        return None
    job.phase("pair copies")
    yield from job.work(seconds * len(pairs), DRAW_OF_COPIES, lambda: speed(*job.visible), "GB/s")
    return [
        PairRoute(
            **route(speed(a, b), seconds, PAIR_COPY_BYTES),
            source=a.uuid,
            target=b.uuid,
            direct=True,
        )
        for a, b in pairs
    ]


def all_reduce(job: Job, seconds: float, meeting: str) -> Steps[Sums]:
    def speed() -> float:
        slowest = min(gpu.nvlink_pace for gpu in job.visible)
        return measured(job, job.gpu.system.all_reduce_speed * slowest)

    job.phase("all-reduce")
    yield from job.work(seconds, DRAW_OF_SUMS, speed, "GB/s")
    sums = 1 + int(speed() * 1e9 * seconds / (2 * ALL_REDUCE_BYTES))
    return {"sums": sums, "damage": None, "bytes": ALL_REDUCE_BYTES, "speed": speed()}
