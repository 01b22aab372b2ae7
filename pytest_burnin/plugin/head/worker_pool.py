"""What all the workers of a run share on the head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from pytest_burnin.diagnosis.crashes.connect_errors import UNREACHABLE
from pytest_burnin.diagnosis.crashes.lost_server import Contacts
from pytest_burnin.diagnosis.server_problems import Problem
from pytest_burnin.launch.build import build
from pytest_burnin.launch.child import Child
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.multiplexer import Switchboard
from pytest_burnin.launch.protocols.keeper import Call, FromKeeper, Hello, ToKeeper, Work
from pytest_burnin.launch.protocols.worker import FromWorker, ToWorker
from pytest_burnin.plugin.head.recorder import Recorder
from pytest_burnin.plugin.planning.file_sync import Sending
from pytest_burnin.spec.inventory import LauncherSpec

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
