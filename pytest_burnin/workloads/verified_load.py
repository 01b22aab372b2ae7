"""Sustained matmuls in one number type, every one of them checked bit for bit."""

from __future__ import annotations

import hashlib
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from pytest_burnin.diagnosis.measurements.mismatches import (
    Matmuls,
    Mismatch,
    Way,
    describe_mismatch,
)
from pytest_burnin.diagnosis.measurements.tflops import Window
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.numbers import number
from pytest_burnin.workloads import bits
from pytest_burnin.workloads.device import Stamp, derive_seed, host_buffer
from pytest_burnin.workloads.known_answer import KnownAnswer, output_types
from pytest_burnin.workloads.matmul_queue import Matmul, MatmulQueue, Problem
from pytest_burnin.workloads.number_types import (
    NumberType,
    Shape,
    multiply,
    random_operand,
    select_arithmetic,
)
from pytest_burnin.workloads.reporter import Reporter

# The device idles while the host proves a known answer, so they are renewed seldom.
KNOWN_ANSWER_LIFE_SECONDS = 600.0
_KNOWN_ANSWER_INTERVAL_SECONDS = 1.0
_MISMATCHES_KEPT = 5
_ROW_SHIFT = 16


def solve(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    product = torch.zeros(len(a), len(b), dtype=dtype, device=a.device)
    multiply(a, b, product)
    return product


def random_problems(
    number_type: NumberType, shape: Shape, seed: int, round_index: int, device: torch.device
) -> list[Problem]:
    """A round's two problems. They share operands, shifted so that their results differ."""
    generator = torch.Generator(device)
    generator.manual_seed(derive_seed(seed, number_type.name, round_index))
    a = random_operand(number_type, shape.side + _ROW_SHIFT, shape.depth, generator, device)
    b = random_operand(number_type, shape.side, shape.depth, generator, device)
    return [
        Problem("repeat", rows, b, solve(rows, b, number_type.output))
        for rows in (a[: shape.side], a[_ROW_SHIFT:])
    ]


def mismatch_of(
    found: bits.Difference, way: Way, type_name: str, seed: int, round_index: int
) -> Mismatch:
    return Mismatch(
        way=way,
        type=type_name,
        time=timestamp(),
        seed=seed,
        round=round_index,
        elements=found.elements,
        bits=found.bits,
        samples=found.samples,
    )


class VerifiedLoad:
    def __init__(
        self,
        number_type: NumberType,
        shape: Shape,
        device: torch.device,
        seed: int,
        window_seconds: float,
        report: Reporter,
        signature: str | None = None,
    ) -> None:
        """`signature` is that of a wrong matmul, if it is not the compute gate's."""
        select_arithmetic(number_type)
        self._type = number_type
        self._shape = shape
        self._device = device
        self._seed = seed
        self._window_seconds = window_seconds
        self._report = report
        self._signature = signature

        self._outputs = output_types(number_type, device)
        widest = max(dtype.itemsize for dtype in self._outputs)
        self._queue = MatmulQueue(device, shape.side**2 * widest, self._examine)
        self._random: list[Problem] = []
        self._known: list[Problem] = []
        self._next_known, self._renewed = 0.0, -math.inf
        self._hasher = ThreadPoolExecutor(max_workers=1)
        self._to_hash = host_buffer(
            shape.side**2 * number_type.output.itemsize // 8, torch.int64, device
        )
        self._digests: list[Future[str]] = []
        self._round = 0

        self.checked: dict[Way, int] = {"repeat": 0, "known_answer": 0}
        self._wrong: dict[Way, int] = {"repeat": 0, "known_answer": 0}
        self._mismatches: list[Mismatch] = []
        self._windows: list[Window] = []
        self._began = time.monotonic()
        self._busy_seconds = 0.0
        self._operations = 0

    @property
    def has_erred(self) -> bool:
        return any(self._wrong.values())

    def renew_known_answers(self) -> None:
        """Does nothing while the last ones are fresh, so call it before each round."""
        if time.monotonic() - self._renewed < KNOWN_ANSWER_LIFE_SECONDS:
            return
        self._known = []
        for dtype in self._outputs:
            seed = derive_seed(self._seed, self._type.name, str(dtype), self._round)
            answer = KnownAnswer(self._type, dtype, self._shape.side, seed)
            a, b = answer.operands(self._device)
            reference = solve(a, b, dtype)
            actual = bits.bits_of(reference)
            expected = answer.correct(actual)
            self.checked["known_answer"] += 1
            if expected is not actual:
                self._record("known_answer", bits.difference(expected, actual))
                reference = bits.tensor_of(expected, like=reference)
            complement = (~bits.words_of(reference)).view(dtype).view(reference.shape)
            self._known += [
                Problem("known_answer", a, b, reference),
                Problem("known_answer", *answer.twin_operands(self._device), complement),
            ]
        self._renewed = time.monotonic()

    def run_round(self, seconds: float) -> None:
        """Draw new inputs, and repeat their matmuls for `seconds`."""
        self.begin_round()
        self.repeat_for(seconds)
        self.end_round()

    def begin_round(self) -> None:
        if not self._round:
            self._began = time.monotonic()
        self._next_known = time.monotonic() + _KNOWN_ANSWER_INTERVAL_SECONDS
        self._random = random_problems(
            self._type, self._shape, self._seed, self._round, self._device
        )
        self.checked["repeat"] += len(self._random)
        self._hash_later(self._random[0].reference)

    def repeat_for(self, seconds: float) -> None:
        end, done = time.monotonic() + seconds, False
        while not done:
            for problem in self._random:
                self._queue.submit(problem)
            if time.monotonic() >= self._next_known:
                self._submit_known_answers()
            done = time.monotonic() >= end
        self._queue.drain()

    def end_round(self) -> None:
        self._submit_known_answers()
        self._queue.drain()
        for problem in self._random:
            if found := bits.non_finite(problem.reference):  # a NaN that repeats is still wrong
                self._record("repeat", found)
        self._random = []
        self._round += 1

    def _submit_known_answers(self) -> None:
        self._next_known = time.monotonic() + _KNOWN_ANSWER_INTERVAL_SECONDS
        for problem in self._known:
            self._queue.submit(problem)

    def finish(self) -> Matmuls:
        self._hasher.shutdown()
        if self._operations:
            if self._windows:  # a sliver of a window would be noise, so it joins the last one
                last = self._windows.pop()
                self._busy_seconds += last.busy_seconds
                self._operations += int(last.operations)
            self._close_window()
        return {
            "shape": self._shape,
            "checked": self.checked,
            "wrong": self._wrong,
            "mismatches": self._mismatches,
            "digests": [digest.result() for digest in self._digests],
            "windows": self._windows,
        }

    def _hash_later(self, product: torch.Tensor) -> None:
        """SHA-256 for the vote, on a host thread while the device goes on."""
        if self._digests:
            self._digests[-1].result()
        self._to_hash.copy_(bits.words_of(product), non_blocking=True)
        copied = Stamp(self._device)

        def digest() -> str:
            copied.wait()
            return hashlib.sha256(self._to_hash.numpy().data).hexdigest()

        self._digests.append(self._hasher.submit(digest))

    def _examine(self, matmul: Matmul) -> None:
        problem = matmul.problem
        self.checked[problem.way] += 1
        if matmul.compared_with is not problem.reference:  # the reference proved wrong meanwhile
            if not bits.same_bits(matmul.output, problem.reference):
                self._diagnose(matmul)
        elif matmul.differs:
            self._diagnose(matmul)
        if problem.way == "repeat":
            self._busy_seconds += matmul.ended.seconds_since(matmul.started)
            self._operations += self._shape.operations
            speed = self._operations / self._busy_seconds / 1e12
            self._report.progress(f"{self._type.name} {number(speed)} TFLOP/s")
            if self._busy_seconds >= self._window_seconds:
                self._close_window()

    def _close_window(self) -> None:
        ended = time.monotonic() - self._began
        self._windows.append(Window(ended, self._busy_seconds, self._operations))
        self._report.speed(self._windows[-1].tflops, "TFLOP/s")
        self._busy_seconds, self._operations = 0.0, 0

    def _diagnose(self, matmul: Matmul) -> None:
        problem = matmul.problem
        if self._wrong[problem.way] >= _MISMATCHES_KEPT:
            self._wrong[problem.way] += 1
            return
        expected, actual = problem.reference, matmul.output
        if problem.way == "repeat":
            # Either of the two may be the wrong one, so a third decides.
            third = solve(problem.a, problem.b, actual.dtype)
            if bits.same_bits(third, actual):
                expected, actual = third, problem.reference
                problem.reference = third
        self._record(problem.way, bits.difference(bits.bits_of(expected), bits.bits_of(actual)))

    def _record(self, way: Way, found: bits.Difference) -> None:
        self._wrong[way] += 1
        if self._wrong[way] <= _MISMATCHES_KEPT:
            mismatch = mismatch_of(found, way, self._type.name, self._seed, self._round)
            self._mismatches.append(mismatch)
            signature = self._signature or f"compute.{way}.{self._type.name}"
            self._report.fault(signature, describe_mismatch(mismatch), mismatch)
