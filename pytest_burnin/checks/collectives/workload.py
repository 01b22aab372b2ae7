"""Verified collectives in a job that has been joined, alone or beside the compute load."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from pytest_burnin.checks.collectives.declaration import BYTES, Exchanges, Segment
from pytest_burnin.checks.compute.declaration import ROUND_SECONDS
from pytest_burnin.checks.compute.workload import KNOWN_ANSWER_LIFE_SECONDS
from pytest_burnin.results.numbers import number
from pytest_burnin.workloads.device import Stamp, derive_seed, share_of_memory
from pytest_burnin.workloads.exchanges import Exchange, Parcels, Sums
from pytest_burnin.workloads.job import nccl_log
from pytest_burnin.workloads.number_types import NUMBER_TYPES, shape_for
from pytest_burnin.workloads.reporter import Reporter
from pytest_burnin.workloads.verified_load import VerifiedLoad

_KINDS: dict[str, Callable[..., Exchange]] = {"all-reduce": Sums, "all-to-all": Parcels}
_CPU_BYTES = 4 * 2**20
_WARM_UP, _LEAST_TIMED = 2, 5
_PRODUCTS_BESIDE_A_SUM_SECONDS = 0.1  # twice an 8 GiB all-reduce at 400 GB/s


class Rounds:
    def __init__(
        self, kind: str, device: str, rank: int, ranks: int, seed: int, report: Reporter
    ) -> None:
        self.checked = 0
        self.damage: str | None = None
        self._kind, self._rank, self._report = kind, rank, report
        self._on = torch.device(device)
        make, most = _KINDS[kind], BYTES[kind]
        size = share_of_memory(self._on, most, 3) if self._on.type == "cuda" else _CPU_BYTES
        self.exchange: Exchange = make(self._on, -self._highest(-size), ranks, seed)

    def _highest(self, own: int) -> int:
        agreed = torch.tensor(own).to(self._on)
        with self._report.in_collective():
            dist.all_reduce(agreed, dist.ReduceOp.MAX)
            return int(agreed)

    def begin(self, done: bool) -> bool:
        """False once any rank is `done`, or has had a wrong result. It lines the ranks up."""
        self.exchange.refill(self._rank, self.checked)
        Stamp(self._on).wait()
        return not self._highest(int(done or bool(self.damage)))

    def verify(self) -> None:
        self.damage = self.exchange.damage()
        self.checked += 1

    def timed(self, seconds: float) -> float | None:
        """The median bus bandwidth in GB/s. Refill and verification are not timed."""
        exchange, report = self.exchange, self._report
        speeds: deque[float] = deque(maxlen=1000)
        first, end = self.checked + _WARM_UP, time.monotonic() + seconds
        report.phase(self._kind)
        while self.begin(self.checked >= first + _LEAST_TIMED and time.monotonic() >= end):
            with report.in_collective():
                started = Stamp(self._on)
                exchange.run()
                taken = Stamp(self._on).seconds_since(started)
            speed = exchange.values.nbytes * exchange.bus_share / taken / 1e9
            if self.checked >= first:
                speeds.append(speed)
                report.speed(speed, "GB/s")
            self.verify()
            report.progress(f"{self._kind} at {number(speed)} GB/s")
        return statistics.median(speeds) if speeds else None

    def result(self, speed: float | None) -> Exchanges:
        size, log = self.exchange.values.nbytes, nccl_log()
        return Exchanges(
            checked=self.checked, damage=self.damage, speed=speed, nccl_log=log, bytes=size
        )


def collective(
    device: str, seed: int, rank: int, ranks: int, report: Reporter, kind: str, seconds: float
) -> Exchanges:
    """Until `seconds` have passed, or any rank gets a wrong result."""
    rounds = Rounds(kind, device, rank, ranks, seed, report)
    return rounds.result(rounds.timed(seconds))


def soak(
    device: str,
    seed: int,
    rank: int,
    ranks: int,
    report: Reporter,
    type_name: str,
    segment: int,
    seconds: float,
) -> Segment:
    """Products while an all-reduce is under way. At the end, the hot network is timed alone."""
    on, seed = torch.device(device), derive_seed(seed, "soak", segment) % 10**9
    shape = shape_for(type_name, on)
    load = VerifiedLoad(NUMBER_TYPES[type_name], shape, on, seed, 10, report, "soak.wrong_product")
    rounds = Rounds("all-reduce", device, rank, ranks, seed, report)
    load.renew_known_answers()
    load.begin_round()
    renewed = round_began = began = time.monotonic()
    report.phase("soak")
    while rounds.begin(load.has_erred or time.monotonic() - began >= seconds):
        with report.in_collective():
            under_way = dist.all_reduce(rounds.exchange.values, async_op=True)
        load.repeat_for(_PRODUCTS_BESIDE_A_SUM_SECONDS)
        with report.in_collective():
            under_way.wait()
            Stamp(on).wait()
        rounds.verify()
        if (now := time.monotonic()) - round_began >= ROUND_SECONDS:
            load.end_round()
            if now - renewed >= KNOWN_ANSWER_LIFE_SECONDS:
                load.renew_known_answers()
                renewed = now
            load.begin_round()
            round_began = now
    loaded = time.monotonic() - began
    load.end_round()
    load.finish()
    return {**rounds.result(rounds.timed(0)), "seconds": loaded}
