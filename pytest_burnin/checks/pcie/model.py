"""Simulated copies to and from the host."""

from __future__ import annotations

from pytest_burnin.checks.pcie.declaration import HOST_COPY_BYTES, Copies
from pytest_burnin.simulation.job import Job, Steps

DRAW_OF_COPIES = 0.2


def measured(job: Job, speed: float) -> float:
    return speed * (1 + job.gpu.chance.jitter(0.003))


def route(speed: float, seconds: float, each_bytes: int) -> Copies:
    copies = 1 + int(speed * 1e9 * seconds / each_bytes)
    return {"copies": copies, "wrong": 0, "lost": 0, "speed": speed, "damage": None}


def host_copies(job: Job, seconds: float) -> Steps[dict[str, Copies]]:
    def speed() -> float:
        return measured(job, job.gpu.host_speed)

    job.phase("host copies")
    yield from job.work(seconds, DRAW_OF_COPIES, speed, "GB/s")
    job.phase(None)
    there, back = (route(speed(), seconds / 2, HOST_COPY_BYTES) for _ in range(2))
    if job.gpu.has("corrupt_copies"):
        there |= {"wrong": 1, "damage": "1 word differed, in bit 0x400"}
    return {"host_to_gpu": there, "gpu_to_host": back}
