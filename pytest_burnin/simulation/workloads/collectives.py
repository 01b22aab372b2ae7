"""Jobs that span servers: collectives, the soak and data-parallel training."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_burnin.results.clock import timestamp
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.company import KILLED_BY
from pytest_burnin.simulation.workloads.compute import DRAW_OF_TENSOR_CORES, Products
from pytest_burnin.simulation.workloads.job import CudaError, Job, NcclError, Steps
from pytest_burnin.simulation.workloads.training import SECONDS_PER_STEP

_SHARE_OF_THE_PORTS = 0.95
_ALL_TO_ALL_OVER_THE_NETWORK = 0.2  # of a ring's speed, since each GPU has one port to itself
_BYTES = {"all-reduce": 8 * 2**30, "all-to-all": 2 * 2**30}
_DRAW_OF_SUMS, _DRAW_OF_TRAINING = 0.35, 0.9
_SECONDS_TO_SHOW = 1.0  # a wrong sum
_PULSE_SECONDS = 30.0
_TOKENS_A_SECOND_FOR_A_TFLOPS = 250
_SHARE_OF_A_STEP_IN_SUMS = 0.1


def _is_over_the_network(job: Job) -> bool:
    is_forced = job.orders["environment"].get("NCCL_MNNVL_ENABLE") == "0"
    return job.company.servers > 1 and (is_forced or not job.server.system.rack_speed)


def _pace(job: Job) -> float:
    company = job.company
    if not _is_over_the_network(job):
        return company.nvlink_pace * company.sum_pace
    return min(company.port_pace, company.sum_pace, 1 if company.leaf else company.uplink_pace)


def _bus_bandwidth(job: Job, kind: str = "all-reduce") -> float:
    system = job.server.system
    if _is_over_the_network(job):
        healthy = _SHARE_OF_THE_PORTS * len(system.modules) * system.port_gbit / 8
        healthy *= 1 if kind == "all-reduce" else _ALL_TO_ALL_OVER_THE_NETWORK
    else:
        healthy = (job.company.servers > 1 and system.rack_speed) or system.all_reduce_speed
    return healthy * _pace(job) * (1 + job.gpu.chance.jitter(0.003))


def _take_part(
    job: Job, phase: str, seconds: float, draw: float, speed: float, unit: str = "GB/s"
) -> Iterator[float]:
    """Until the time is up or a sum is wrong, unless any server's rank dies or hangs first."""
    company, began = job.company, job.now
    end = min(began + seconds, max(began + _SECONDS_TO_SHOW, company.spoilt_from))
    job.gpu.draw = draw
    job.phase(phase)
    while job.now < end:
        yield min(end, company.breaks_at, company.hangs_at)
        for planted in job.gpu.planted:
            if planted.fault in KILLED_BY and began < planted.at <= job.now:
                raise CudaError(KILLED_BY[planted.fault])
        if job.now >= company.breaks_at:
            raise NcclError("remote process exited or there was a network error")
        while job.now >= company.hangs_at:
            job.tell("pulse", waits=not job.gpu.has("hang"))
            yield job.now + _PULSE_SECONDS
        job.tell("speed", speed=speed, unit=unit)
    job.phase(None)


def _result(job: Job, checked: float, speed: float) -> dict[str, Any]:
    damage = None
    if job.now >= job.company.spoilt_from:  # a ring passes it on to every rank
        chance = Chance.of(job.seed, job.now)
        expected = chance.randrange(0x4A000000, 0x4B000000)
        damage = (
            f"at least 1 element wrong at {timestamp()}; first at element "
            f"{chance.randrange(2**31)}: expected {expected:#010x}, got {expected ^ 0x400:#010x}"
        )
    way = "NET/IB/0/GDRDMA" if _is_over_the_network(job) else "P2P/MNNVL"
    log = f" via {way}" if job.company.servers > 1 else ""
    return {"checked": 1 + int(checked), "damage": damage, "speed": speed, "nccl_log": log}


def _exchanges(kind: str, speed: float, seconds: float) -> float:
    return speed * 1e9 * seconds / (2 * _BYTES[kind])


def collective(job: Job, kind: str, seconds: float) -> Steps[dict[str, Any]]:
    speed, began = _bus_bandwidth(job, kind), job.now
    yield from _take_part(job, kind, seconds, _DRAW_OF_SUMS, speed)
    return _result(job, _exchanges(kind, speed, job.now - began), speed)


def soak(job: Job, type_name: str, segment: int, seconds: float) -> Steps[dict[str, Any]]:
    speed, began = _bus_bandwidth(job), job.now
    products = Products(job, type_name, seconds, "soak.wrong_product")
    yield from _take_part(job, "soak", seconds, DRAW_OF_TENSOR_CORES, speed)
    # Subtracting times could fall short by a rounding error, and leave a sliver owed.
    loaded = seconds if job.now >= began + seconds else job.now - began
    products.account_for(loaded)
    return {**_result(job, _exchanges("all-reduce", speed, loaded), speed), "seconds": loaded}


def train(job: Job, seconds: float) -> Steps[dict[str, Any]]:
    gpu, began = job.gpu, job.now
    alone = _TOKENS_A_SECOND_FOR_A_TFLOPS * gpu.system.tflops["bf16"] * gpu.compute_pace
    speed = alone / (1 + _SHARE_OF_A_STEP_IN_SUMS / _pace(job))
    yield from _take_part(job, "training", seconds, _DRAW_OF_TRAINING, speed, "tokens/s")
    result = _result(job, (job.now - began) / SECONDS_PER_STEP, speed)
    if result["damage"]:
        result["damage"] = f"after step {result['checked']:,}, the replicas' weights differed"
    return {**result, "alone": alone, "spikes": []}
