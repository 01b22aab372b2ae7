"""What one server's workers have learnt, for those that come after them."""

from __future__ import annotations

from pytest_burnin.launch.protocols.worker import Checkpoint
from pytest_burnin.plugin import ordering
from pytest_burnin.plugin.head.bug_reports import hosts_to_ask
from pytest_burnin.plugin.head.recorder import Recorder
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.results.faults import Finding
from pytest_burnin.targets.checkpoint import notes_prefix
from pytest_burnin.targets.monitor import History


class CarryOver:
    def __init__(self, target: str, recorder: Recorder) -> None:
        self.gone: Finding | None = None  # why no further worker is started
        self._target = target
        self._recorder = recorder

    def take_history(self, message: Checkpoint, side_by_side: bool) -> None:
        packed = message["packed"]
        if side_by_side:  # a worker on one GPU has counted only its own share
            history = History.unpack(self._recorder.run.histories.get(self._target, ""))
            history.events = history.events.merged(History.unpack(packed).events)
            packed = history.pack()
        self._recorder.journal.add_history(message["of"] or self._target, packed)

    def brief(self, assignment: Assignment) -> Assignment:
        run = self._recorder.run
        if assignment.takes_bug_reports:
            assignment = assignment.model_copy(update=self._bug_reports())
        if orders := assignment.group:
            notes = (key for key in run.histories if key.startswith(notes_prefix(self._target)))
            keys = (*orders.hosts, *notes)
            histories = {key: run.histories[key] for key in keys if key in run.histories}
            briefed = orders.model_copy(update={"histories": histories, "attempt": run.attempt})
            return assignment.model_copy(update={"group": briefed})
        learnt = {
            "history": run.histories.get(self._target, ""),
            "census_failed": any(map(ordering.makes_loads_pointless, run.briefs(self._target))),
        }
        return assignment.model_copy(update=learnt)

    def _bug_reports(self) -> dict[str, list[str]]:
        run, files = self._recorder.run, self._recorder.bug_reports
        members = set(run.plan.members.get(self._target, ()))
        findings = (finding for brief in run.briefs(self._target) for finding in brief.findings)
        return {
            "bug_reports_owed": sorted(set(hosts_to_ask(findings, self._target, members))),
            "bug_reports_taken": list(filter(files.was_asked, members or [self._target])),
        }
