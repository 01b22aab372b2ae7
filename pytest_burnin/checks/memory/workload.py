"""The workload behind `test_memory.py` and `test_host_memory.py`."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable

import torch

from pytest_burnin.checks.memory.declaration import Patterns
from pytest_burnin.diagnosis.measurements.mismatches import BadSweep, BadWord, describe_bad_sweep
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.results.numbers import size
from pytest_burnin.workloads import memory_region
from pytest_burnin.workloads.bits import as_hex
from pytest_burnin.workloads.device import Stamp, derive_seed
from pytest_burnin.workloads.patterns import Action, Kind, Pattern, Sweeper, TorchSweeper
from pytest_burnin.workloads.reporter import Reporter

_BAD_SWEEPS_KEPT = 10
_WALKING_STRIDE = 8
_COPIES_TIMED = 21
_CHECKERBOARD = 0x5555555555555555


def check_memory(
    device: str,
    seed: int,
    report: Reporter,
    amount: float,
    seconds: float,
    retention: float,
    signature: str = "memory.errors",
) -> Patterns:
    """Repeat the patterns for `seconds`, at least once; then test retention, and time a copy."""
    on = torch.device(device)
    sweeper, note = choose_sweeper(on)
    free = memory_region.free_bytes(on)
    chunks = memory_region.allocate(on, memory_region.bytes_wanted(on, amount, free), free)
    test = PatternTest(chunks, sweeper, seed, report, signature)
    report.phase("patterns")
    end = time.monotonic() + seconds
    passes = 0
    while not passes or time.monotonic() < end:
        began, moved = time.monotonic(), test.bytes_moved
        for run_pattern in test.patterns().values():
            run_pattern(passes)
        report.speed((test.bytes_moved - moved) / (time.monotonic() - began) / 1e9, "GB/s")
        passes += 1
    test.retention(retention)
    bandwidth = test.copy_bandwidth()
    return {
        "bytes": test.byte_count,
        "free_bytes": free,
        "passes": passes,
        "kernels": note,
        "words_checked": test.words_checked,
        "words_wrong": test.words_wrong,
        "bad_sweeps": test.bad_sweeps,
        "bandwidth": bandwidth,
    }


def choose_sweeper(device: torch.device) -> tuple[Sweeper, str]:
    """The fused kernels if they build here, and a note that says which is in use."""
    reference = TorchSweeper(device)
    if device.type != "cuda":
        return reference, reference.name
    words = torch.zeros(2**16, dtype=torch.int64, device=device)
    try:
        from pytest_burnin.workloads.pattern_kernels import TritonSweeper

        fused = TritonSweeper(device)
        fused.sweep(words, 0, Pattern(Kind.CONSTANT), Action.WRITE, False)
    except Exception as error:  # Triton needs a C compiler, which many servers lack
        torch.cuda.synchronize(device)  # raises if it was the GPU that failed
        return reference, f"{reference.name}, because Triton failed: {error!r}"
    for kind in Kind:
        _require_agreement(fused, reference, words, Pattern(kind, key=derive_seed(kind.name)))
    return fused, fused.name


def _require_agreement(
    fused: Sweeper, reference: Sweeper, words: torch.Tensor, pattern: Pattern
) -> None:
    """The kernels must write what torch writes, and find one word that is changed."""
    first = 2**33
    fused.sweep(words, first, pattern, Action.WRITE, False)
    words[7] ^= 1
    found = []
    for sweeper in (fused, reference):
        sweeper.sweep(words, first, pattern, Action.CHECK, False)
        found.append(sweeper.take_damage())
    if found[0] != found[1] or found[0].words != 1:
        raise CannotJudge(
            f"the Triton kernel and torch disagree on the {pattern.kind.name.lower()} pattern",
            signature="memory.kernels_disagree",
        )


class PatternTest:
    """Each sweep covers the whole region before the next begins, so caches cannot hide a fault."""

    def __init__(
        self,
        chunks: list[torch.Tensor],
        sweeper: Sweeper,
        seed: int,
        report: Reporter,
        signature: str = "memory.errors",
    ) -> None:
        firsts = itertools.accumulate((len(chunk) for chunk in chunks), initial=0)
        self._chunks = list(zip(firsts, chunks, strict=False))
        self._sweeper = sweeper
        self._seed = seed
        self._report = report
        self._signature = signature
        self.byte_count = 8 * sum(len(chunk) for chunk in chunks)
        self.bytes_moved = 0
        self.words_checked: dict[str, int] = {}
        self.words_wrong: dict[str, int] = {}
        self.bad_sweeps: list[BadSweep] = []

    def patterns(self) -> dict[str, Callable[[int], None]]:
        """Each takes the number of the pass."""
        return {
            "address": self._address,
            "moving inversions": self._moving_inversions,
            "walking bits": self._walking_bits,
            "random": self._random,
        }

    def _address(self, _pass: int) -> None:
        self._both_ways("address", Pattern(Kind.ADDRESS))

    def _moving_inversions(self, this_pass: int) -> None:
        name = "moving inversions"
        for key in (0, _CHECKERBOARD, derive_seed(self._seed, name, this_pass)):
            pattern = Pattern(Kind.CONSTANT, key)
            self._sweep(name, pattern, Action.WRITE)
            self._sweep(name, pattern, Action.CHECK_AND_INVERT)
            self._sweep(name, ~pattern, Action.CHECK_AND_INVERT, descending=True)
            self._sweep(name, pattern, Action.CHECK)

    def _walking_bits(self, this_pass: int) -> None:
        # Neighbouring words already cover all 64 bits; eight passes walk each word through them.
        for shift in range(this_pass % _WALKING_STRIDE, 64, _WALKING_STRIDE):
            self._both_ways("walking bits", Pattern(Kind.WALKING, shift))

    def _random(self, this_pass: int) -> None:
        self._both_ways("random", self._random_pattern(this_pass))

    def retention(self, pause: float) -> None:
        self._both_ways("retention", self._random_pattern("retention"), pause)

    def copy_bandwidth(self) -> float:
        """GB/s of a plain copy, read plus written: the median of several, each checked."""
        (_, source), (target_first, target) = self._chunks[:2]
        pattern = self._random_pattern("copy")
        self._sweeper.sweep(source, target_first, pattern, Action.WRITE, False)
        spans = []
        for _ in range(_COPIES_TIMED):
            self._sweeper.sweep(target, target_first, ~pattern, Action.WRITE, False)
            started = Stamp(source.device)
            target.copy_(source)
            spans.append((started, Stamp(source.device)))
            self._report.progress("timing copies")
            self._sweeper.sweep(target, target_first, pattern, Action.CHECK, False)
        seconds = statistics.median(ended.seconds_since(started) for started, ended in spans)
        self._tally("copy", _COPIES_TIMED * len(target))
        return 2 * 8 * len(source) / seconds / 1e9

    def _random_pattern(self, purpose: object) -> Pattern:
        return Pattern(Kind.RANDOM, derive_seed(self._seed, "memory", purpose))

    def _both_ways(self, name: str, pattern: Pattern, pause: float = 0) -> None:
        for polarity in (pattern, ~pattern):
            self._sweep(name, polarity, Action.WRITE)
            self._report.idle_until(time.monotonic() + pause, f"{name}, pausing for {pause:.0f}s")
            self._sweep(name, polarity, Action.CHECK)

    def _sweep(self, name: str, pattern: Pattern, action: Action, descending: bool = False) -> None:
        doing = f"{name} over {size(self.byte_count)}"
        for first, chunk in reversed(self._chunks) if descending else self._chunks:
            self._sweeper.sweep(chunk, first, pattern, action, descending)
            self._report.progress(doing)
        self.bytes_moved += self.byte_count * (2 if action is Action.CHECK_AND_INVERT else 1)
        if action is not Action.WRITE:
            self._tally(name, self.byte_count // 8)

    def _tally(self, name: str, words: int) -> None:
        damage = self._sweeper.take_damage()
        self.words_checked[name] = self.words_checked.get(name, 0) + words
        self.words_wrong[name] = self.words_wrong.get(name, 0) + damage.words
        if not damage.words or len(self.bad_sweeps) >= _BAD_SWEEPS_KEPT:
            return
        samples = [
            BadWord(
                offset=hex(8 * index),
                expected=as_hex(expected),
                actual=as_hex(actual),
                mask=as_hex(expected ^ actual),
            )
            for index, expected, actual in damage.samples
        ]
        sweep = BadSweep(
            pattern=name,
            time=timestamp(),
            seed=self._seed,
            words=damage.words,
            bits=as_hex(damage.bits),
            samples=samples,
        )
        self.bad_sweeps.append(sweep)
        self._report.fault(self._signature, describe_bad_sweep(sweep), sweep)
