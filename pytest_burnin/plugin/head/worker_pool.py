"""What all the workers of a run share on the head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from pytest_burnin.diagnosis.crashes.lost_server import UNREACHABLE, Contacts
from pytest_burnin.diagnosis.server_problems import Problem
from pytest_burnin.launch.build import build
from pytest_burnin.launch.child import Child
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.multiplexer import Switchboard
from pytest_burnin.launch.protocols.keeper import Call, FromKeeper, Hello, ToKeeper, Work
from pytest_burnin.launch.protocols.worker import Checkpoint, FromWorker, ToWorker
from pytest_burnin.plugin import ordering
from pytest_burnin.plugin.head.bug_reports import hosts_to_ask
from pytest_burnin.plugin.head.recorder import Recorder
from pytest_burnin.plugin.planning.file_sync import Sending
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.results.faults import Finding
from pytest_burnin.spec.inventory import LauncherSpec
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


_LOG_BYTES_KEPT = 32 * 1024
_KEEPERS_PATIENCE = 5  # times the head's, so that a stalled head does not cost the night

WorkerProcess = Child[ToKeeper | ToWorker, FromKeeper | FromWorker]  # or its keeper


@dataclass
class WorkerPool:
    launcher: Launcher
    spec: LauncherSpec
    dead_after: float
    recorder: Recorder
    sending: Sending | None
    out_of_reach: dict[str, Problem]
    board: Switchboard = field(default_factory=Switchboard)

    def __post_init__(self) -> None:
        self.contacts = Contacts(self.spec.lost_after)

    def obstacle(self, host: str) -> tuple[str, str] | None:
        """A signature and a sentence, if it is already known that `host` cannot be tested."""
        if problem := self.out_of_reach.get(host):
            return problem.signature, problem.message.replace("<host>", host)
        why = self.launcher.obstacle(host)
        return (UNREACHABLE, why) if why else None

    def start_worker(
        self, host: str, assignment: str, earlier: Hello | None, on_news: Callable[[], None]
    ) -> WorkerProcess:
        """Raises `OSError` if the launcher cannot be run."""
        if not self.sending:
            return self._start(
                host, "pytest_burnin.plugin.worker", {"assignment": assignment}, on_news
            )
        work: Work = {
            "assignment": assignment,
            "folder": str(self.sending.folder),
            "parcel": self.sending.parcel,
            "patience": _KEEPERS_PATIENCE * self.spec.lost_after,
        }
        privileged = self.spec.privileged
        call: Call = {"build": build(), "privileged": privileged, "earlier": earlier, "work": work}
        return self._start(host, "pytest_burnin.agent.keeper", call, on_news)

    def _start(
        self, host: str, module: str, first: ToKeeper | ToWorker, on_news: Callable[[], None]
    ) -> WorkerProcess:
        child = self.launcher.start(host, module, log_bytes=_LOG_BYTES_KEPT)
        child.send(first)
        self.board.add(child, on_news)
        return child
