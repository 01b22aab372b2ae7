"""The memory pattern test on the host's own memory, in processes bound to each NUMA node."""

from __future__ import annotations

from typing import Any

from pytest_burnin.checks.memory.gpu_memory import MemoryTest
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


class HostMemoryTest:
    def __init__(self, gpus: Gpus) -> None:
        access = gpus.access
        identities = _identities(access.found["numa_nodes"])
        self._parts = {identity["uuid"]: identity["label"] for identity in identities}
        total = access.durations.host_memory_size
        available = access.connection.call("available_memory", {})["bytes"]
        if total <= 1:
            total *= available
        if total > available * MOST_OF_A_HOST:  # each process would weigh only its own share
            raise CannotJudge(
                f"could not allocate the {size(int(total))} of host memory to be tested: only "
                f"{size(available)} is available, and {MOST_OF_A_HOST:.0%} of that is safe to take",
                signature="memory.not_allocated",
            )
        self._test = MemoryTest(
            Gpus(access, [Gpu(access, identity) for identity in identities]),
            access.durations.model_copy(update={"memory_size": total / len(identities)}),
            access.observer.evidence,
            signature="host.memory_errors",
        )

    @property
    def bytes_covered(self) -> int:
        return sum(self._test.bytes_covered.without_faults().values())

    @property
    def wrong_words(self) -> dict[str, Any]:
        """The worst of each node's processes."""
        worst_last = sorted(self._test.wrong_words.items(), key=lambda item: _badness(item[1]))
        return {self._parts[process.uuid]: reading for process, reading in worst_last}


def _badness(reading: Reading | Fault) -> float:
    return 0.5 + (reading.severity == "fail") / 4 if isinstance(reading, Fault) else reading.value
