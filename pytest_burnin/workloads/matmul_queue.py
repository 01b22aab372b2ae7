"""Keeps the device fed with matmuls, and compares each one with its reference there."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_burnin.diagnosis.measurements.mismatches import Way
from pytest_burnin.workloads.bits import words_of
from pytest_burnin.workloads.device import Stamp, host_buffer
from pytest_burnin.workloads.number_types import multiply

# Odd, so that two alternating problems never find their own last result in a buffer.
_IN_FLIGHT = 5


@dataclass(eq=False)
class Problem:
    way: Way
    a: torch.Tensor
    b: torch.Tensor
    reference: torch.Tensor


@dataclass(frozen=True)
class Matmul:
    """A matmul that was compared. `output` is good until the next one is submitted."""

    problem: Problem
    compared_with: torch.Tensor
    output: torch.Tensor
    differs: torch.Tensor
    started: Stamp
    ended: Stamp


class MatmulQueue:
    """The host looks at a matmul only when its buffer is needed again.

    By then the next few are queued, so the device never waits, and a wrong matmul is still
    there to be examined.
    """

    def __init__(
        self, device: torch.device, output_bytes: int, on_done: Callable[[Matmul], None]
    ) -> None:
        self._device = device
        self._on_done = on_done
        words = output_bytes // 8
        self._buffers = torch.zeros(_IN_FLIGHT, words, dtype=torch.int64, device=device)
        self._unequal = torch.empty(words, dtype=torch.bool, device=device)
        self._flags = host_buffer(_IN_FLIGHT, torch.bool, device)
        self._last_solved: list[int] = [0] * _IN_FLIGHT
        self._pending: deque[Matmul] = deque()
        self._submitted = 0

    def submit(self, problem: Problem) -> None:
        if len(self._pending) == _IN_FLIGHT:
            self._finish_oldest()
        slot = self._submitted % _IN_FLIGHT
        self._submitted += 1
        expected = words_of(problem.reference)
        words = self._buffers[slot, : len(expected)]
        if self._last_solved[slot] == id(problem):
            words.zero_()  # or a matmul that wrote nothing would pass on the old result
        self._last_solved[slot] = id(problem)
        output = words.view(problem.reference.dtype).view(problem.reference.shape)

        started = Stamp(self._device)
        multiply(problem.a, problem.b, output)
        unequal = torch.ne(words, expected, out=self._unequal[: len(expected)])
        differs = self._flags[slot]
        differs.copy_(unequal.view(torch.int64).any(), non_blocking=True)
        ended = Stamp(self._device)
        self._pending.append(Matmul(problem, problem.reference, output, differs, started, ended))

    def drain(self) -> None:
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        matmul = self._pending.popleft()
        matmul.ended.wait()
        self._on_done(matmul)
