"""Data-parallel training under SpikeGuard, in a job that has been joined."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_burnin.training import Incident, SpikeGuard, SpikeGuardError
from pytest_burnin.workloads.decoder import Decoder, loss_of, make_deterministic, size_for
from pytest_burnin.workloads.device import Stamp
from pytest_burnin.workloads.digests import Digester
from pytest_burnin.workloads.job import transport
from pytest_burnin.workloads.lessons import Lessons
from pytest_burnin.workloads.reporter import Reporter

_LEAST_STEPS = 30  # SpikeGuard takes twenty to learn the usual loss
_STEPS_ALONE = 12
_WARM_UP = 2


class _Replica:
    def __init__(self, device: torch.device, seed: int, rank: int) -> None:
        self.device, self.size = device, size_for(device)
        self.model: torch.nn.Module = Decoder(self.size, device, seed)
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.size.learning_rate)
        self.lessons = Lessons(self.size, device, seed, rank)
        self._seconds: deque[float] = deque(maxlen=1000)

    def step(self, batch: tuple[torch.Tensor, torch.Tensor], guard: SpikeGuard | None) -> bool:
        started = Stamp(self.device)
        loss = loss_of(self.model(batch[0]), batch[1])
        loss.backward()  # type: ignore[no-untyped-call]
        if is_taken := not guard or guard.check(loss):
            self.optimizer.step()
            self._seconds.append(Stamp(self.device).seconds_since(started))
        self.optimizer.zero_grad()
        return is_taken

    @property
    def tokens_per_second(self) -> float | None:
        timed = list(self._seconds)[_WARM_UP:]
        return self.size.batch * self.size.context / statistics.median(timed) if timed else None


def train(
    device: str, seed: int, rank: int, ranks: int, scratch: str, report: Reporter, seconds: float
) -> dict[str, Any]:
    """Until `seconds` have passed, the replicas differ, or a spike is not the data's."""
    on = torch.device(device)
    make_deterministic()
    alone = _speed_alone(on, seed, rank)
    replica, digester = _Replica(on, seed, rank), Digester(on, seed)
    damage, end = None, time.monotonic() + seconds
    tempfile.tempdir = scratch  # for SpikeGuard's evidence
    report.phase("training")
    with report.in_collective():
        replica.model = DistributedDataParallel(replica.model, broadcast_buffers=False)
        guard = SpikeGuard(replica.model, replica.optimizer, replica.lessons, on_hardware="raise")
        try:
            for batch in guard.batches(steps=sys.maxsize):
                is_taken = replica.step(batch, guard)
                report.progress(f"step {guard.step:,}")
                if not is_taken or guard.replaying:
                    continue
                is_late = guard.step >= _LEAST_STEPS and time.monotonic() >= end
                digests, is_over = _compare(replica, digester, is_late, ranks)
                if len(set(digests)) > 1:
                    damage = _blame_the_odd_replica(digests, rank, guard.step, report)
                if damage or is_over or any(each.cause != "data" for each in guard.incidents):
                    break
        except SpikeGuardError as error:
            if not error.incident:
                raise
    for incident in guard.incidents:
        _own_up(incident, rank, ranks, report)
    return {
        "checked": guard.step,
        "damage": damage,
        "speed": replica.tokens_per_second,
        "alone": alone,
        "spikes": [(each.cause, each.action, each.message) for each in guard.incidents],
        **transport(),
    }


def _speed_alone(device: torch.device, seed: int, rank: int) -> float | None:
    replica = _Replica(device, seed, rank)
    for step in range(_STEPS_ALONE):
        replica.step(replica.lessons[step], None)
    return replica.tokens_per_second


def _compare(
    replica: _Replica, digester: Digester, is_late: bool, ranks: int
) -> tuple[list[int], bool]:
    """Every rank's digest of its weights, and whether any has run out of time."""
    digest = torch.stack([digester.digest(weight) for weight in replica.model.parameters()]).sum()
    own = torch.stack((digest, digest.new_tensor(int(is_late))))
    everyones = own.new_empty(2 * ranks)
    dist.all_gather_into_tensor(everyones, own)
    values = everyones.tolist()
    return values[::2], any(values[1::2])


def _blame_the_odd_replica(digests: list[int], rank: int, step: int, report: Reporter) -> str:
    usual, votes = Counter(digests).most_common(1)[0]
    said = f"after step {step + 1:,}, {votes:,} of {len(digests):,} replicas had the same weights"
    if 2 * votes > len(digests) and digests[rank] != usual:
        report.fault("cluster.training.replicas", f"{said}, and this one had others")
    return said


def _own_up(incident: Incident, rank: int, ranks: int, report: Reporter) -> None:
    """The loop is deterministic, so replays that differ on a few ranks show their chips."""
    is_a_minority = 2 * len(incident.ranks) < ranks
    if rank in incident.ranks and (incident.cause == "hardware" or is_a_minority):
        details = Path(incident.evidence).read_text() if incident.evidence else None
        report.fault("cluster.training.spikes", f"under SpikeGuard: {incident.message}", details)
