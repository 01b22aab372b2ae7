"""The memory pattern test on a server's GPUs, and what it measured."""

from __future__ import annotations

from typing import NamedTuple

from pytest_burnin.checks.memory.declaration import CHECK_MEMORY, Patterns
from pytest_burnin.diagnosis.measurements.mismatches import describe_bad_sweep
from pytest_burnin.results.evidence import Evidence
from pytest_burnin.results.numbers import counted, size
from pytest_burnin.results.records import Reading
from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu

_LONGEST_PASS_SECONDS = 3600.0


def run_patterns(gpus: Gpus, amount: float, signature: str = "memory.errors") -> MemoryResults:
    """On `amount` bytes of each GPU's memory or, if that is at most 1, that share of the free."""
    durations = gpus.access.durations
    seconds, pause = durations.memory_patterns, durations.retention_pause
    results = gpus.load(
        CHECK_MEMORY,
        {"amount": amount, "seconds": seconds, "retention": pause, "signature": signature},
        timeout=seconds + 2 * pause + _LONGEST_PASS_SECONDS,
        hang_after=durations.hang_after,
    )
    _attach(gpus.access.observer.evidence, results.without_faults())
    return MemoryResults(
        wrong_words=results.map(_wrong_words),
        bandwidth=results.map(lambda result: result["bandwidth"]),
        bytes_covered=results.map(lambda result: result["bytes"]),
        percent_covered=results.map(lambda r: round(100 * r["bytes"] / r["free_bytes"], 2)),
    )


class MemoryResults(NamedTuple):
    wrong_words: PerGpu[Reading]
    bandwidth: PerGpu[float]
    bytes_covered: PerGpu[int]
    percent_covered: PerGpu[float]  # of the memory that was free


def _attach(evidence: Evidence, results: dict[Gpu, Patterns]) -> None:
    patterns = [
        {
            "device": gpu.name,
            "pattern": pattern,
            "bytes covered": result["bytes"],
            "words checked": checked,
            "words wrong": result["words_wrong"][pattern],
            "kernels": result["kernels"],
        }
        for gpu, result in results.items()
        for pattern, checked in result["words_checked"].items()
    ]
    words = [
        {"device": gpu.name, "pattern": sweep["pattern"], "time": sweep["time"], **word}
        for gpu, result in results.items()
        for sweep in result["bad_sweeps"]
        for word in sweep["samples"]
    ]
    for name, rows in (("wrong-words", words), ("patterns", patterns)):
        if rows:
            evidence.table(name, rows)


def _wrong_words(result: Patterns) -> Reading:
    if not (wrong := sum(result["words_wrong"].values())):
        return Reading(0)
    total = f"{counted(wrong, 'wrong read')} in all, over {size(result['bytes'])}"
    return Reading(wrong, f"{describe_bad_sweep(result['bad_sweeps'][0])}; {total}")
