"""The pattern test on a server's GPUs and on the host's own memory, and what it measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pytest_burnin.checks.memory.declaration import CHECK_MEMORY, Patterns
from pytest_burnin.diagnosis.measurements.bandwidth_limits import MOST_OF_A_HOST
from pytest_burnin.diagnosis.measurements.mismatches import describe_bad_sweep
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.evidence import Evidence
from pytest_burnin.results.faults import CannotJudge, Fault
from pytest_burnin.results.numbers import counted, size
from pytest_burnin.results.records import Part, Reading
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


_MOST_PROCESSES = 16
_CPUS_FOR_EACH = 4


def _identities(nodes: dict[str, list[int]]) -> list[Message]:
    """One process cannot fill a node's memory channels."""
    each = min(_MOST_PROCESSES // len(nodes), *(len(c) // _CPUS_FOR_EACH for c in nodes.values()))
    groups = [
        (node, cpus[n :: each or 1]) for node, cpus in nodes.items() for n in range(each or 1)
    ]
    return [
        {
            "kind": "cpu",
            "index": index,
            "uuid": f"HOST-{index}",
            "label": f"host memory (NUMA node {node})",
            "cpus": cpus,
        }
        for index, (node, cpus) in enumerate(groups)
    ]


@dataclass(frozen=True)
class HostMemoryResults:
    bytes_covered: int
    wrong_words: dict[Part, Reading | Fault]  # by NUMA node, the worst of its processes


def run_host_patterns(gpus: Gpus, amount: float) -> HostMemoryResults:
    """On `amount` bytes of their host's memory or, if that is at most 1, that share of the free."""
    access = gpus.access
    identities = _identities(access.found["numa_nodes"])
    available = access.connection.ask().available_memory()
    total = amount * available if amount <= 1 else amount
    if total > available * MOST_OF_A_HOST:  # each process would weigh only its own share
        raise CannotJudge(
            f"could not allocate the {size(int(total))} of host memory to be tested: only "
            f"{size(available)} is available, and {MOST_OF_A_HOST:.0%} of that is safe to take",
            signature="memory.not_allocated",
        )
    node_of = {Gpu(access, identity): Part("", identity["label"]) for identity in identities}
    results = run_patterns(Gpus(access, list(node_of)), total / len(node_of), "host.memory_errors")
    worst_last = sorted(results.wrong_words.items(), key=lambda item: _badness(item[1]))
    return HostMemoryResults(
        sum(results.bytes_covered.without_faults().values()),
        {node_of[process]: reading for process, reading in worst_last},
    )


def _badness(reading: Reading | Fault) -> float:
    """Wrong words outrank a crash, which outranks an error."""
    return 0.5 + (reading.severity == "fail") / 4 if isinstance(reading, Fault) else reading.value
