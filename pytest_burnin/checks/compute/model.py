"""Simulated matmuls."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator

from pytest_burnin.checks.compute.declaration import ROUND_SECONDS, Burnt
from pytest_burnin.diagnosis.measurements.mismatches import (
    Matmuls,
    Mismatch,
    Way,
    WrongElement,
    describe_mismatch,
)
from pytest_burnin.diagnosis.measurements.tflops import Window
from pytest_burnin.results.clock import timestamp
from pytest_burnin.simulation.chance import Chance
from pytest_burnin.simulation.hardware.gpu import IDLE
from pytest_burnin.simulation.hardware.server import CUDA, TORCH
from pytest_burnin.simulation.job import CudaError, Job, Steps, paced

_FAULTY_TYPE = "bf16"  # a bad tensor core corrupts the one type that it computes
_WAY_THAT_SEES: dict[str, Way] = {"bit_flip": "repeat", "stuck_bit": "known_answer"}
_SIDE, _DEPTH = 8192, 32768
_DRAW = {"fp64": 0.85, "fp32": 0.9}
DRAW_OF_TENSOR_CORES = 0.99


def _mismatch(job: Job, way: Way, type_name: str, round_index: int) -> Mismatch:
    chance = Chance.of(job.gpu.uuid, job.seed, way)
    expected = chance.randrange(0x4000, 0x4400)
    bit = 1 if way == "vote" else 1 << chance.randrange(7)
    element = WrongElement(
        row=chance.randrange(_SIDE),
        column=chance.randrange(_SIDE),
        expected=f"{expected:#06x}",
        actual=f"{expected ^ bit:#06x}",
    )
    return Mismatch(
        way=way,
        type=type_name,
        time=timestamp(job.server.clock.time()),
        seed=job.seed,
        round=round_index,
        elements=1,
        bits=f"{bit:#06x}",
        samples=[element],
    )


class SimulatedMatmuls:
    def __init__(self, job: Job, name: str, window: float, signature: str | None = None) -> None:
        """`signature` is that of a wrong matmul, if it is not the compute gate's."""
        if name not in job.gpu.system.tflops:
            raise CudaError(f"this GPU has no {name}")
        self._job, self._name, self._window, self._signature = job, name, window, signature
        self._began = job.now
        self._unwindowed = 0.0  # seconds of work
        self._windows: list[Window] = []
        self._mismatches: dict[Way, Mismatch] = {}

    def repeat_for(self, seconds: float) -> Iterator[float]:
        job, draw = self._job, _DRAW.get(self._name, DRAW_OF_TENSOR_CORES)
        last = job.now
        for due in job.work(seconds, draw, self._tflops, "TFLOP/s"):
            yield due
            if due < math.inf:
                self.account_for(job.now - last)
            last = job.now

    def _tflops(self) -> float:
        gpu = self._job.gpu
        return gpu.system.tflops[self._name] * gpu.compute_pace * (1 + gpu.chance.jitter(0.004))

    def account_for(self, seconds: float) -> None:
        job = self._job
        self._unwindowed += seconds
        while self._unwindowed >= self._window:
            self._close_window(self._window)
        for fault, way in _WAY_THAT_SEES.items():
            if self._name == _FAULTY_TYPE and way not in self._mismatches and job.gpu.has(fault):
                round_index = int((job.now - self._began) / ROUND_SECONDS)
                self._mismatches[way] = found = _mismatch(job, way, self._name, round_index)
                signature = self._signature or f"compute.{way}.{self._name}"
                job.fault(signature, describe_mismatch(found))

    def _close_window(self, seconds: float) -> None:
        self._unwindowed -= seconds
        ended = round(self._job.now - self._began - self._unwindowed, 3)
        self._windows.append(Window(ended, seconds, round(self._tflops() * 1e12 * seconds)))

    def finish(self, rounds: int) -> Matmuls:
        if not self._windows:
            self._close_window(self._unwindowed)
        seconds = self._job.now - self._began
        matmuls = int(sum(w.operations for w in self._windows)) // (2 * _SIDE**2 * _DEPTH)
        return {
            "shape": (_SIDE, _DEPTH),
            "checked": {"repeat": 2 * rounds + matmuls, "known_answer": 2 * math.ceil(seconds)},
            "wrong": {way: int(way in self._mismatches) for way in _WAY_THAT_SEES.values()},
            "mismatches": list(self._mismatches.values()),
            "digests": [
                self._digest(index, self._began + index * seconds / rounds)
                for index in range(rounds)
            ],
            "windows": self._windows,
        }

    def _digest(self, round_index: int, at: float) -> str:
        """A hash of all that decides a matmul's bits. GPUs that round wrongly do so alike."""
        gpu = self._job.gpu
        work: list[object] = [gpu.system.gpu_name, self._job.seed, self._name, round_index]
        if self._name == _FAULTY_TYPE:
            spoilers = ("wrong_rounding", "stuck_bit")
            work += sorted({p.fault for p in gpu.planted if p.fault in spoilers and p.at <= at})
        return hashlib.sha256(repr(work).encode()).hexdigest()


@paced(seconds=lambda given, _: given["seconds"] * len(given["types"]))
def burn(job: Job, types: list[str], seconds: float, window: float) -> Steps[dict[str, Burnt]]:
    results: dict[str, Burnt] = {}
    software = f"torch {TORCH}, CUDA {CUDA}, {job.gpu.system.multiprocessors} SMs"
    for name in types:
        matmuls = SimulatedMatmuls(job, name, window)
        job.phase(name)
        yield from matmuls.repeat_for(seconds)
        job.phase(None)
        rounds = max(2, math.ceil(seconds / ROUND_SECONDS))
        results[name] = {**matmuls.finish(rounds), "software": software}
        job.say({"event": "finished", "stage": name, "value": results[name]})
    return results


def save_product(job: Job, type_name: str, round_index: int) -> Steps[None]:
    yield from job.work(1, IDLE)


def compare_product(job: Job, type_name: str, round_index: int) -> Steps[Mismatch]:
    yield from job.work(1, IDLE)
    return _mismatch(job, "vote", type_name, round_index)
