"""Verified copies between the host and each GPU, and the link as it was under that traffic."""

from __future__ import annotations

from typing import Any

from pytest_burnin.diagnosis.wording import counted, number
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.gpus import Gpus, PerGpu
from pytest_burnin.targets.load import SET_UP_SECONDS

_WAYS = {"host_to_gpu": "host to GPU", "gpu_to_host": "GPU to host"}


class HostCopies:
    def __init__(self, gpus: Gpus) -> None:
        durations, self._identities = gpus.access.durations, gpus.access.watch.gpus
        self._results, self._watched = gpus.load(
            "pytest_burnin.workloads.copies:host_copies",
            {"seconds": durations.pcie_copies},
            timeout=durations.pcie_copies + SET_UP_SECONDS,
            hang_after=durations.hang_after,
        )

    def link(self, key: str) -> PerGpu[float | Unmeasured]:
        """The lowest `width` or `generation` seen."""
        return self._watched.map(lambda seen: seen.lowest(f"pcie_{key}", "host copies"))

    def speed(self, way: str) -> PerGpu[Any]:
        speeds: PerGpu[Any] = self._results.map(lambda result: float(result[way]["speed"]))
        for gpu, speed in speeds.without_faults().items():
            if gpu.numa_node is None or not self._identities[gpu.uuid]["cpus"]:
                doubt = (
                    f"{number(speed)} GB/s from {_WAYS[way]} misses the gate, but the copies "
                    "could not be bound to its NUMA node, which may be why"
                )
                speeds[gpu] = Reading(speed, findings=(Finding("error", f"pcie.{way}", doubt),))
        return speeds

    @property
    def wrong(self) -> PerGpu[Reading]:
        return self._results.map(_wrong_copies)


def _wrong_copies(result: dict[str, Any]) -> Reading:
    sentences = [
        f"{route['wrong']:,} of {counted(route['copies'], 'transfer')} from {words} arrived "
        f"wrong; {route['damage']}"
        for way, words in _WAYS.items()
        if (route := result[way])["wrong"]
    ]
    return Reading(sum(route["wrong"] for route in result.values()), "; ".join(sentences))
