"""A verified all-reduce among the devices of one server: NCCL on GPUs, gloo on a processor."""

from __future__ import annotations

import os
import statistics
import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from pytest_burnin.diagnosis.wording import counted, number
from pytest_burnin.results.clock import timestamp
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import Stamp, derive_seed, share_of_memory
from pytest_burnin.workloads.job import join_within_a_server
from pytest_burnin.workloads.reporter import Reporter

_GPU_BYTES = 8 * 2**30  # published bandwidths are for 8 GiB; 1 GiB is about 14% slower
_CPU_BYTES = 4 * 2**20
_COLUMNS = 2**14
_ROWS_CHECKED_AT_ONCE = 2**12
_WARM_UP, _LEAST_TIMED = 2, 5


class Sums:
    """Integers that differ by rank, position and iteration, and whose sum in fp32 is exact.

    An element is its row's term plus its column's, so the answer needs no second buffer.
    """

    def __init__(self, device: torch.device, byte_count: int, ranks: int, seed: int) -> None:
        self.values = torch.empty(byte_count // 4 // _COLUMNS, _COLUMNS, device=device)
        self._ranks, self._seed = ranks, seed
        self._total_terms: list[torch.Tensor] = []

    def refill(self, rank: int, iteration: int) -> None:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "sums", iteration))
        bound = 2**23 // self._ranks
        # One sign for each iteration, so that sums reach 2**23 and use every mantissa bit.
        sign = -1 if iteration % 2 else 1
        rows, columns = (
            sign * torch.randint(1, bound, (self._ranks, *shape), generator=generator)
            for shape in ((len(self.values), 1), (1, _COLUMNS))
        )
        on = self.values.device
        torch.add(rows[rank].float().to(on), columns[rank].float().to(on), out=self.values)
        self._total_terms = [terms.sum(0).float().to(on) for terms in (rows, columns)]

    def damage(self) -> str | None:
        rows, columns = self._total_terms
        for start in range(0, len(self.values), _ROWS_CHECKED_AT_ONCE):
            block = slice(start, start + _ROWS_CHECKED_AT_ONCE)
            expected, actual = rows[block] + columns, self.values[block]
            if not bits.same_bits(expected, actual):
                found = bits.difference(bits.bits_of(expected), bits.bits_of(actual))
                if not found.samples:
                    return f"a sum differed at {timestamp()}, but not when it was looked at again"
                first = found.samples[0]
                return (
                    f"at least {counted(found.elements, 'element')} wrong at {timestamp()}; first "
                    f"at element {(start + first['row']) * _COLUMNS + first['column']}: "
                    f"expected {first['expected']}, got {first['actual']}"
                )
        return None


def all_reduce(
    device: str,
    seed: int,
    rank: int,
    ranks: int,
    scratch: str,
    report: Reporter,
    seconds: float,
    meeting: str,
) -> dict[str, Any]:
    """Until `seconds` have passed, or any rank gets a wrong sum."""
    on = torch.device(device)
    os.environ["NCCL_DEBUG"] = "INFO"  # so that the log names the transport
    join_within_a_server(device, rank, ranks, os.path.join(scratch, meeting))
    size = torch.tensor(share_of_memory(on, _GPU_BYTES, 3) if on.type == "cuda" else _CPU_BYTES)
    size = size.to(on)
    dist.all_reduce(size, dist.ReduceOp.MIN)
    sums = Sums(on, int(size), ranks, seed)
    bus_bytes = sums.values.nbytes * 2 * (ranks - 1) / ranks
    speeds: deque[float] = deque(maxlen=1000)
    iteration, damage, end = 0, None, time.monotonic() + seconds
    report.phase("all-reduce")
    while True:
        sums.refill(rank, iteration)
        done = iteration >= _WARM_UP + _LEAST_TIMED and time.monotonic() >= end
        stop = torch.tensor(int(done or bool(damage))).to(on)
        dist.all_reduce(stop, dist.ReduceOp.MAX)  # which also lines the ranks up for the timing
        if stop.item():
            break
        started = Stamp(on)
        dist.all_reduce(sums.values)
        speed = bus_bytes / Stamp(on).seconds_since(started) / 1e9
        damage = sums.damage()
        if iteration >= _WARM_UP:
            speeds.append(speed)
            report.speed(speed, "GB/s")
        report.progress(f"all-reduce at {number(speed)} GB/s")
        iteration += 1
    report.wait_for_others()  # a rank that left early would break the others' connections
    return {
        "sums": iteration,
        "damage": damage,
        "bytes": sums.values.nbytes,
        "speed": statistics.median(speeds) if speeds else None,
    }
