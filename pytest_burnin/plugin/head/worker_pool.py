"""What all the workers of a run share on the head."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pytest_burnin.diagnosis.crashes.connect_errors import UNREACHABLE
from pytest_burnin.diagnosis.server_problems import Problem
from pytest_burnin.launch.build import build
from pytest_burnin.launch.child import Child
from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.launch.multiplexer import Switchboard
from pytest_burnin.launch.protocols.keeper import Call, Hello, ToKeeper, Work
from pytest_burnin.launch.protocols.worker import ToWorker
from pytest_burnin.plugin.head.recorder import Recorder
from pytest_burnin.plugin.planning.file_sync import Sending
from pytest_burnin.spec.inventory import LauncherSpec

_LOG_BYTES_KEPT = 32 * 1024
_QUIET_SECONDS = 6.0  # three of a worker's heartbeats
_KEEPERS_PATIENCE = 5  # times the head's, so that a stalled head does not cost the night

WorkerProcess = Child  # or its keeper


@dataclass
class HeadState:
    launcher: Launcher
    spec: LauncherSpec
    dead_after: float
    recorder: Recorder
    sending: Sending | None
    out_of_reach: dict[str, Problem]
    board: Switchboard = field(default_factory=Switchboard)
    heard: dict[str, float] = field(default_factory=dict)  # when each server last spoke
    connected: dict[object, str] = field(default_factory=dict)  # the host of each open line
    lost: dict[str, float] = field(default_factory=dict)  # when each lost server had last spoken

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
        return self.start_keeper(host, earlier, on_news, work)

    def start_keeper(
        self, host: str, earlier: Hello | None, on_news: Callable[[], None], work: Work | None
    ) -> WorkerProcess:
        """With no `work`, it only reports whether the host rebooted, with its kernel log."""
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

    @property
    def _same_moment(self) -> float:
        return max(self.spec.lost_after / 4, _QUIET_SECONDS)

    def knows_who_went_with(self, host: str) -> bool:
        return time.monotonic() > self.lost[host] + self._same_moment + _QUIET_SECONDS

    def lost_with(self, host: str) -> int:
        """Also those that fell silent then, and whose connections have not yet given up."""
        long_ago = time.monotonic() - _QUIET_SECONDS
        silent = [(h, self.heard[h]) for h in self.connected.values() if self.heard[h] < long_ago]
        moments = [*self.lost.items(), *silent]
        return len({h for h, at in moments if abs(at - self.lost[host]) <= self._same_moment}) - 1

    def witness_for(self, host: str) -> str | None:
        """The other server that is likeliest to answer."""
        others = (other for other in self.heard if other != host)
        return max(others, key=self.heard.__getitem__, default=None)
