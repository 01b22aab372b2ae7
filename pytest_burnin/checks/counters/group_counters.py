"""L10's closing gates, judged again over what a rack or cluster has been through."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any
from unittest import SkipTest

from pytest_burnin.checks.counters.error_counters import Closing
from pytest_burnin.gates.gate import Gate
from pytest_burnin.gates.rack_faults import OF_THE_RACK
from pytest_burnin.results.faults import Fault, NotApplicable, TooFewServers
from pytest_burnin.results.widespread import widespread
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.group.node import Member

NVLINKS = (
    "nvlink.faults",
    "nvlink.replays",
    "nvlink.corrected",
    "nvlink.bit_error_rate",
    "sxid.events",
)

_VALUES: dict[str, Callable[[Closing], Any]] = {
    "xid.events": lambda run: run.kernel.xids,
    "sxid.events": lambda run: run.kernel.sxids,
    "slowdown.thermal": lambda run: run.slowdown("thermal"),
    "slowdown.brake": lambda run: run.slowdown("brake"),
    "ecc.uncorrected": lambda run: run.ecc("uncorrected"),
    "ecc.corrected": lambda run: run.ecc("corrected"),
    "ecc.remap": lambda run: run.remap_flags,
    "ecc.sram": lambda run: run.sram_flag,
    "nvlink.faults": lambda run: run.nvlink_faults,
    "nvlink.replays": lambda run: run.nvlink_replays,
    "nvlink.corrected": lambda run: run.nvlink_corrected,
    "nvlink.bit_error_rate": lambda run: run.nvlink_bit_error_rate,
    "pcie.replays": lambda run: run.pcie_replays,
    "pcie.corrected": lambda run: run.kernel.pcie_corrected,
    "pcie.uncorrected": lambda run: run.kernel.pcie_uncorrected,
    "host.machine_checks": lambda run: run.kernel.machine_checks,
    "host.memory_corrected": lambda run: run.kernel.memory_corrected,
    "host.device_faults": lambda run: run.kernel.device_faults,
}
THE_REST = tuple(name for name in _VALUES if name not in NVLINKS)


class GroupCounters:
    def __init__(self, group: Group) -> None:
        if group.was_halted and not len(group):
            raise TooFewServers("a leak set all of its servers aside")
        self._group = group
        self._closings = group.try_each(lambda server: Closing(server.gpus))
        group.wait_for_the_lost()

    def check(self, gate: Gate, names: Collection[str]) -> None:
        """With the limits and the waivers that those gates have at L10."""
        gates = self._group.profile.gates
        judged = [n for n in names if n in gates and gates[n].is_judged]
        # What the rack as a whole has failed for must not come back to blame each server.
        judged = [name for name in judged if name not in self._group.notes.get(OF_THE_RACK, ())]
        gate.check(
            self._with_the_shared_apart({s: self._missed(s, judged) for s in self._closings})
        )
        closings = (each for each in self._closings.values() if isinstance(each, Closing))
        if not any(closing.followed_a_load for closing in closings):
            raise SkipTest("no load ran before it, so a count of zero proves nothing")

    def _with_the_shared_apart(self, missed: dict[Any, Any]) -> dict[Any, Any]:
        faults = {server: each for server, each in missed.items() if isinstance(each, Fault)}
        every = [finding for fault in faults.values() for finding in fault.findings]
        shared = widespread(every, {server.name for server in missed}, self._group.name)
        for server, fault in faults.items():
            findings = [shared.get(finding.signature, finding) for finding in fault.findings]
            missed[server] = Fault.of(findings)
        return missed

    def _missed(self, server: Member, names: list[str]) -> int | Fault | NotApplicable:
        if isinstance(closing := self._closings[server], Fault):
            return closing
        findings, applies = [], False
        for name in names:
            spec = self._group.profile.gates[name]
            own = Gate(name, spec, server.name, self._group.observer.fault)
            try:
                values, applies = _VALUES[name](closing), True
            except NotApplicable:
                continue
            except Fault as unread:
                findings += unread.findings
                applies = True
                continue
            with contextlib.suppress(NotApplicable, Fault):  # `conclude` has its findings
                own.check(values)
            findings += own.conclude()
        if not applies:
            return NotApplicable("the profile has no such counters to judge")
        return Fault.of(findings) if findings else 0
