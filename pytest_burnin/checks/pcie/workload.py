"""Verified copies between the host and a GPU, over ends and routes that pairs of GPUs use too."""

from __future__ import annotations

import statistics
import time
from collections import deque

import torch

from pytest_burnin.checks.pcie.declaration import HOST_COPY_BYTES, Copies
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.workloads.bits import as_hex
from pytest_burnin.workloads.device import Stamp, derive_seed, host_buffer, select, share_of_memory
from pytest_burnin.workloads.patterns import Action, Kind, Pattern, TorchSweeper
from pytest_burnin.workloads.reporter import Reporter

_CPU_COPY_BYTES = 2**20
COPIES_TIMED = 11
_SPEED_INTERVAL_SECONDS = 0.5


class End:
    """One end of a link. It makes its own reference, so no copy vouches for another."""

    def __init__(self, device: torch.device, byte_count: int, seed: int, pin: bool = False) -> None:
        """With `pin`, this end is host memory that `device` can reach."""
        count = byte_count // 8
        self.device = torch.device("cpu") if pin else device
        self.inbox, *self.references = (
            host_buffer(count, torch.int64, device)
            if pin
            else torch.empty(count, dtype=torch.int64, device=device)
            for _ in range(3)
        )
        self._sweeper = TorchSweeper(self.device)
        pattern = Pattern(Kind.RANDOM, derive_seed(seed, "copies"))
        self._patterns = (pattern, ~pattern)
        for words, values in zip(self.references, self._patterns, strict=True):
            self._sweeper.sweep(words, 0, values, Action.WRITE, False)
        self.inbox.copy_(self.references[0])
        self._held = 0

    def flip(self) -> int:
        """Which reference comes next. Every bit changes, so a copy that is lost shows."""
        self._held ^= 1
        return self._held

    def damage(self, words: torch.Tensor, which: int) -> str | None:
        self._sweeper.sweep(words, 0, self._patterns[which], Action.CHECK, False)
        if not (found := self._sweeper.take_damage()).words:
            return None
        index, expected, actual = found.samples[0]
        return (
            f"{counted(found.words, 'word')} wrong at {timestamp()}, failing bits "
            f"{as_hex(found.bits)}; first at offset {hex(8 * index)}: "
            f"expected {as_hex(expected)}, got {as_hex(actual)}"
        )


class Route:
    """Copies in one direction, timed on the `gpu` that issues them."""

    def __init__(self, source: End, target: End, gpu: torch.device) -> None:
        self.source, self.target, self._gpu = source, target, gpu
        self.seconds: deque[float] = deque(maxlen=1000)
        self.copies = self.wrong = self.lost = 0
        self.first_damage: str | None = None

    def copy(self) -> bool:
        """Whether it arrived whole."""
        which, target = self.target.flip(), self.target
        select(self._gpu)
        started = Stamp(self._gpu)
        target.inbox.copy_(self.source.references[which], non_blocking=True)
        self.seconds.append(Stamp(self._gpu).seconds_since(started))
        self.copies += 1
        if torch.equal(target.inbox, target.references[which]):
            return True
        self.wrong += 1
        is_untouched = torch.equal(target.inbox, target.references[which ^ 1])
        self.lost += is_untouched or not target.inbox.any()
        if not self.first_damage:
            again = "it differed, but not when it was looked at again"
            self.first_damage = target.damage(target.inbox, which) or again
        return False

    @property
    def speed(self) -> float:
        return self.target.inbox.nbytes / statistics.median(self.seconds) / 1e9

    def result(self) -> Copies:
        return Copies(
            copies=self.copies,
            wrong=self.wrong,
            lost=self.lost,
            speed=self.speed,
            damage=self.first_damage,
        )


def copy_bytes(device: torch.device, most: int) -> int:
    return share_of_memory(device, most, 16) if device.type == "cuda" else _CPU_COPY_BYTES


def host_copies(
    device: str, seed: int, rank: int, ranks: int, report: Reporter, seconds: float
) -> dict[str, Copies]:
    """All GPUs copy at once for `seconds`. Then each is timed alone, since they share uplinks."""
    on = torch.device(device)
    size = copy_bytes(on, HOST_COPY_BYTES)
    gpu, host = End(on, size, seed), End(on, size, seed, pin=True)
    routes = {"host_to_gpu": Route(host, gpu, on), "gpu_to_host": Route(gpu, host, on)}

    def both_ways() -> None:
        for name, route in routes.items():
            if not route.copy() and route.wrong == 1:
                _require_sound_references(host)
                way = name.replace("_to_", " to ").replace("gpu", "GPU")
                report.fault("pcie.copy_errors", f"a copy from {way}: {route.first_damage}")
        report.progress(f"copying at {number(routes['host_to_gpu'].speed)} GB/s")

    both_ways()  # wakes the link, which is slower while idle
    end = report.wait_for_others() + seconds
    report.phase("host copies")
    while (now := time.monotonic()) < end:
        while time.monotonic() < min(end, now + _SPEED_INTERVAL_SECONDS):
            both_ways()
        report.speed(size / routes["host_to_gpu"].seconds[-1] / 1e9, "GB/s")
    report.phase(None)
    for turn in range(ranks):
        report.wait_for_others()
        if turn == rank:
            for route in routes.values():
                route.seconds.clear()
            for _ in range(COPIES_TIMED):
                both_ways()
    return {name: route.result() for name, route in routes.items()}


def _require_sound_references(host: End) -> None:
    for which, words in enumerate(host.references):
        if damage := host.damage(words, which):
            raise CannotJudge(
                f"the host's own buffer changed, so suspect its memory: {damage}",
                signature="pcie.host_buffer",
            )
