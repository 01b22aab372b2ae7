"""The memory pattern test on the host's own memory, in processes bound to each NUMA node."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_burnin.checks.memory.gpu_memory import run_patterns
from pytest_burnin.diagnosis.measurements.bandwidth_limits import MOST_OF_A_HOST
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import CannotJudge, Fault
from pytest_burnin.results.numbers import size
from pytest_burnin.results.records import Reading
from pytest_burnin.targets.gpus import Gpu, Gpus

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
    wrong_words: dict[str, Reading | Fault]  # by NUMA node, the worst of its processes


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
    node_of = {Gpu(access, identity): identity["label"] for identity in identities}
    results = run_patterns(Gpus(access, list(node_of)), total / len(node_of), "host.memory_errors")
    worst_last = sorted(results.wrong_words.items(), key=lambda item: _badness(item[1]))
    return HostMemoryResults(
        sum(results.bytes_covered.without_faults().values()),
        {node_of[process]: reading for process, reading in worst_last},
    )


def _badness(reading: Reading | Fault) -> float:
    return 0.5 + (reading.severity == "fail") / 4 if isinstance(reading, Fault) else reading.value
