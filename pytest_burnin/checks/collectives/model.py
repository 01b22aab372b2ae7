"""Jobs that span servers: collectives, the soak and data-parallel training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_burnin.checks.compute.model import DRAW_OF_TENSOR_CORES, Products
from pytest_burnin.diagnosis.measurements.bandwidth_limits import bucket_mib
from pytest_burnin.nvidia.nccl_log import telling_lines
from pytest_burnin.results.clock import timestamp
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.job import CudaError, Job, NcclError, Steps
from pytest_burnin.simulation.nccl import Communicator
from pytest_burnin.simulation.peers import KILLED_BY

_SHARE_OF_THE_PORTS = 0.95
_ALL_TO_ALL_OVER_THE_NETWORK = 0.2  # of a ring's speed, since each GPU has one port to itself
_BYTES = {"all-reduce": 8 * 2**30, "all-to-all": 2 * 2**30}
_DRAW_OF_SUMS, _DRAW_OF_TRAINING = 0.35, 0.9
_SECONDS_TO_SHOW = 1.0  # a wrong sum
_PULSE_SECONDS = 30.0
_TOKENS_A_SECOND_FOR_A_TFLOPS = 250
_TOKENS_IN_A_STEP = 16 * 2048
_SHARE_OF_A_STEP_BACKWARD = 0.6
# The bytes of the largest decoder's fp32 matrices, in the order in which their gradients come.
GRADIENTS = tuple(4 * 2048 * rows for rows in (4096, *(5632, 11264, 2048, 6144) * 4, 4096))


def _is_over_the_network(job: Job) -> bool:
    is_forced = job.orders["environment"].get("NCCL_MNNVL_ENABLE") == "0"
    return job.company.servers > 1 and (is_forced or not job.server.system.rack_speed)


def _pace(job: Job) -> float:
    company = job.company
    if not _is_over_the_network(job):
        return company.nvlink_pace * company.sum_pace
    return min(company.port_pace, company.sum_pace, 1 if company.leaf else company.uplink_pace)


def _communicator(job: Job) -> Communicator:
    system, servers = job.server.system, job.company.servers
    if _is_over_the_network(job):
        healthy, nodes = _SHARE_OF_THE_PORTS * len(system.modules) * system.port_gbit / 8, servers
    else:
        healthy, nodes = (servers > 1 and system.rack_speed) or system.all_reduce_speed, 1
    speed = healthy * _pace(job) * (1 + job.gpu.chance.jitter(0.003))
    return Communicator(job.orders["ranks"], servers, nodes, speed, "AMD" in system.processor)


def _bus_bandwidth(job: Job, kind: str = "all-reduce") -> float:
    nccl = _communicator(job)
    if nccl.nodes == 1:  # as it was measured, latency and all
        return nccl.speed
    if kind == "all-to-all":
        return nccl.speed * _ALL_TO_ALL_OVER_THE_NETWORK
    return nccl.bus_bandwidth(_BYTES[kind])


def buckets_of(gradients: Sequence[int], mebibytes: int) -> list[int]:
    """DDP closes a bucket with the gradient that fills it, and never splits one."""
    buckets = [0]
    for size in gradients:
        if buckets[-1] >= mebibytes * 2**20:
            buckets.append(0)
        buckets[-1] += size
    return buckets


def seconds_for_a_step(alone: float, nccl: Communicator, mebibytes: int) -> float:
    """Buckets leave one at a time, as the backward pass fills them. SpikeGuard's sum follows."""
    backward, filled, arrived = _SHARE_OF_A_STEP_BACKWARD * alone, 0.0, 0.0
    for size in buckets_of(GRADIENTS, mebibytes):
        filled += backward * size / sum(GRADIENTS)
        arrived = max(arrived, filled) + nccl.seconds_for_a_ring(size)
    return alone - backward + arrived + nccl.seconds_for_a_ring(16)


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
            job.say({"event": "pulse", "waits": not job.gpu.has("hang")})
            yield job.now + _PULSE_SECONDS
        job.speed(speed, unit)
    job.phase(None)


def _result(job: Job, checked: float, speed: float, kind: str = "all-reduce") -> dict[str, Any]:
    damage = None
    if job.now >= job.company.spoilt_from:  # a ring passes it on to every rank
        chance = Chance.of(job.seed, job.now)
        expected = chance.randrange(0x4A000000, 0x4B000000)
        damage = (
            f"at least 1 element wrong at {timestamp(job.server.clock.time())}; first at element "
            f"{chance.randrange(2**31)}: expected {expected:#010x}, got {expected ^ 0x400:#010x}"
        )
    may_use_nvls = kind == "all-reduce" and "NCCL_ALGO" not in job.orders["environment"]
    log = telling_lines(_communicator(job).log(job.orders["first_rank"] + job.rank, may_use_nvls))
    return {"checked": 1 + int(checked), "damage": damage, "speed": speed, "nccl_log": log}


def _exchanges(kind: str, speed: float, seconds: float) -> float:
    return speed * 1e9 * seconds / (2 * _BYTES[kind])


def collective(job: Job, kind: str, seconds: float) -> Steps[dict[str, Any]]:
    speed, began = _bus_bandwidth(job, kind), job.now
    yield from _take_part(job, kind, seconds, _DRAW_OF_SUMS, speed)
    return _result(job, _exchanges(kind, speed, job.now - began), speed, kind)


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
    nccl = _communicator(job)
    step = seconds_for_a_step(_TOKENS_IN_A_STEP / alone, nccl, bucket_mib(nccl.ranks))
    speed = _TOKENS_IN_A_STEP / step
    yield from _take_part(job, "training", seconds, _DRAW_OF_TRAINING, speed, "tokens/s")
    result = _result(job, (job.now - began) / step, speed)
    if result["damage"]:
        result["damage"] = f"after step {result['checked']:,}, the replicas' weights differed"
    return {**result, "alone": alone, "tokens_in_a_step": _TOKENS_IN_A_STEP, "spikes": []}
