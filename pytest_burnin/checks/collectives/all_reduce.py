"""A verified collective over a rack or cluster, judged without the servers that spoil it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from pytest_burnin.checks.collectives.bisect_nodes import NodeSearch
from pytest_burnin.checks.collectives.busbw_model import ExpectedSpeed
from pytest_burnin.checks.collectives.collective_run import Trial, run_trials
from pytest_burnin.checks.collectives.declaration import COLLECTIVE
from pytest_burnin.checks.collectives.nccl_tests import run_nccl_tests
from pytest_burnin.checks.collectives.rerun import JobResults, run_until_clean
from pytest_burnin.results.faults import Fault, NotApplicable
from pytest_burnin.results.numbers import counted
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.group.node import Node


def run_collective(
    group: Group, gates: str, selected: Collection[str], over_nvlink: bool = False
) -> CollectiveResults:
    """`gates` is what its gates' names start with, such as `rack.all_to_all`."""
    if not group.is_a_lone_server:
        group.require_partners()
    elif group.profile.device.kind == "gpu" and len(group[0].gpus) < 2:
        raise NotApplicable("it takes two GPUs")
    speed_gate, kind = f"{gates}.efficiency", gates.rpartition(".")[2].replace("_", "-")
    expected = ExpectedSpeed(group, speed_gate if speed_gate in selected else None, over_nvlink)

    def measure(subsets: list[list[Node]], seconds: float) -> list[Trial]:
        if group.profile.network.nccl_tests and kind == "all-reduce":
            return run_nccl_tests(group, subsets, seconds, expected)
        workload, arguments = COLLECTIVE, {"kind": kind, "seconds": seconds}
        return run_trials(group, subsets, workload, arguments, expected.environment)

    search = NodeSearch(group, kind, f"{gates}.errors", measure, expected)
    return CollectiveResults(search, run_until_clean(search, group.durations.collective))


class CollectiveResults(JobResults):
    @property
    def bus_bandwidth(self) -> float | Unmeasured:
        speed = self._trial.speed
        return Unmeasured("it gave no speed") if speed is None else speed

    @property
    def arithmetic(self) -> list[str]:
        bound = self._expected.bound(self._trial.hosts, self._trial.size)
        if isinstance(bound, Unmeasured) or self._group.is_a_lone_server:
            return []
        return [f"the bound is {bound.arithmetic}"]

    @property
    def efficiency(self) -> Reading | Unmeasured:
        trial, expected = self._trial, self._expected
        self._group.require_partners()
        if expected.detours(trial):
            return Unmeasured("the data did not go the way that is under test; see the transport")
        if isinstance(bound := expected.bound(trial.hosts, trial.size), Unmeasured):
            return bound
        if (share := expected.share(trial)) is None:
            return Unmeasured("it gave no speed")
        figures = f"{expected.describe(trial)} ({bound.arithmetic})"
        if why := expected.doubt(trial):
            return Unmeasured(why)
        return Reading(
            share,
            f"the {self._kind} over {counted(len(trial.hosts), 'server')} reached {figures}; "
            "no server or leaf stood out, so look at what they all share",
        )

    @property
    def transports(self) -> list[str]:
        self._group.require_partners()
        counts = Counter(each.name for each in self._trial.transports.values())
        return [f"{counted(count, 'server')} used {name}" for name, count in counts.items()]

    @property
    def detours(self) -> dict[Node, Any]:
        found = self._expected.detours(self._trial)
        return {s: Fault.of([found[s.name]]) if s.name in found else 0 for s in self._group}
