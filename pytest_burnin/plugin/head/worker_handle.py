"""The head's side of one assignment: starts its worker, holds it to deadlines, and replaces it."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from pytest_burnin.diagnosis.crashes.lost_server import UNREACHABLE, Loss, why_unreached
from pytest_burnin.diagnosis.telemetry.series import Series
from pytest_burnin.launch.child import Child, Stopwatch
from pytest_burnin.launch.launcher import RETRY_SECONDS
from pytest_burnin.launch.protocols.keeper import FromKeeper, Hello, Refused, WorkerEnded
from pytest_burnin.launch.protocols.worker import FromWorker, Progress, record_in
from pytest_burnin.plugin import ordering
from pytest_burnin.plugin.head.progress import Activity
from pytest_burnin.plugin.head.worker_pool import CarryOver, WorkerPool, WorkerProcess
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.evidence import TELEMETRY_SUFFIX, Evidence
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import duration
from pytest_burnin.results.records import Result
from pytest_burnin.results.run import CUT_SHORT
from pytest_burnin.targets.monitor import VITALS
from pytest_burnin.targets.reconnect import Reconnect

_KEPT = 60  # one comes each second


class LastMoments:
    def __init__(self) -> None:
        self._moments: deque[tuple[float, str, str]] = deque(maxlen=_KEPT)

    def add(self, progress: Progress) -> None:
        self._moments.append((time.time(), progress["text"], progress["vitals"]))

    def attach(self, evidence: Evidence) -> None:
        if not self._moments:
            return
        began, series = self._moments[0][0], Series(1)
        for at, _, vitals in self._moments:
            for device, values in json.loads(vitals).items():
                series.add(at - began, device, dict(zip(VITALS, values, strict=True)))
        if rows := series.rows(began):
            evidence.table(f"last{TELEMETRY_SUFFIX}", rows)
        lines = (f"{timestamp(at)} {text}\n" for at, text, _ in self._moments)
        evidence.text("last-progress.log", "".join(lines))


GRACE_SECONDS = 8.0  # for a teardown, and for the keeper to say how it went

_KILL_SECONDS = 10.0  # nothing waits longer for a process that will not die
_MOST_LOSSES = 3


class _Line:
    """One worker, from its start to its end."""

    def __init__(self, child: WorkerProcess, owed: int, time_allowed: float) -> None:
        self.child = child
        self.owed_at_start = owed
        self.time_allowed = time_allowed
        self.own_time, self.silence = Stopwatch(), Stopwatch()
        self.has_spoken = False  # the worker itself
        self.hello: Hello | None = None  # its keeper's
        self.farewell: Refused | WorkerEnded | None = None
        self.complaint: tuple[str, str] | None = None  # the head's, which then hung up
        self.since_hang_up = Stopwatch()
        self.beaten_at = time.monotonic()


class Lane:
    """A worker that is lost costs the test it was in; a new one does the rest."""

    def __init__(
        self,
        assignment: Assignment,
        head: WorkerPool,
        carry_over: CarryOver,
        on_news: Callable[[], None],
    ) -> None:
        self.activity: Activity | None = None
        self.lost_server: Reconnect | None = None
        self._assignment = assignment
        self._host = assignment.target
        self._head = head
        self._carry_over = carry_over
        self._on_news = on_news
        self._owed = {test.id: test for test in assignment.tests}
        self._timeout = assignment.profile.lengths[assignment.length].check_timeout
        self._line: _Line | None = None
        self._earlier: Hello | None = None  # the last keeper's hello
        self._last_moments = LastMoments()
        self._start_at = 0.0
        self._trying_since: float | None = None  # to reach its server
        self._has_retried = False
        self._losses = 0  # of the connection
        self._halted = False

    @property
    def done(self) -> bool:
        return not self._line and not self.lost_server and (self._halted or not self._owed)

    @property
    def child(self) -> Child | None:
        if self._line:
            return self._line.child
        return self.lost_server.call if self.lost_server else None

    def halt(self) -> None:
        """The worker finishes its module, whose load is already spent, and starts no other."""
        self._halted = True
        if self._line:
            self._line.child.send({"event": "halt"})

    def advance(self) -> None:
        if self._line:
            self.take_messages()
            self._supervise(self._line)
        if self.lost_server and (finding := self.lost_server.finding()):
            self._close_search(self.lost_server, finding)
        if not (self._line or self.lost_server or self.done) and time.monotonic() >= self._start_at:
            self._start_worker()

    def settle_loss(self) -> None:
        """The run is being aborted, but what a server has already said of itself stands."""
        if self.lost_server and (finding := self.lost_server.finding_so_far()):
            self._close_search(self.lost_server, finding)

    def _start_worker(self) -> None:
        if obstacle := self._head.obstacle(self._host):
            self._carry_over.gone = self._carry_over.gone or self._error(*obstacle)
        if self._carry_over.gone:
            self._give_up(self._carry_over.gone)
            return
        owed = {"tests": list(self._owed.values())}
        rest = self._carry_over.brief(self._assignment).model_copy(update=owed)
        orders = rest.model_dump_json()
        self._trying_since = self._trying_since or time.monotonic()
        try:
            child = self._head.start_worker(self._host, orders, self._earlier, self._on_news)
        except OSError as error:
            self._give_up(self._error("launcher.broken", f"the launcher cannot be run: {error}"))
        else:
            time_allowed = max(self._timeout, self._head.launcher.start_seconds)
            self._line = _Line(child, len(self._owed), time_allowed)

    def take_messages(self) -> None:
        if (line := self._line) and line.child.messages:
            line.silence = Stopwatch()
            if not line.complaint or self._host not in self._head.contacts.heard:
                self._head.contacts.heard[self._host] = time.monotonic()
            while line.child.messages:
                self._on_message(line, line.child.messages.popleft())

    def _on_message(self, line: _Line, message: FromKeeper | FromWorker) -> None:
        recorder = self._head.recorder
        match message["event"]:
            case "heartbeat":
                line.has_spoken = True
                self._head.contacts.connected[self] = self._host
            case "hello":
                line.hello = self._earlier = message
                self._trying_since = None
                recorder.repro.hostnames[self._host] = message["hostname"]
            case "refused" | "worker_ended":
                line.farewell = message
            case "log_since":  # only a keeper with no work sends it
                pass
            case "started":
                self.activity = Activity(self._host, message["test"], time.time())
                line.own_time, line.time_allowed = Stopwatch(), self._timeout
            case "waited":
                line.time_allowed += message["seconds"]
            case "progress":
                if self.activity:
                    self.activity.text, self.activity.hottest = message["text"], message["hottest"]
                    self._last_moments.add(message)
            case "history":
                self._carry_over.take_history(message, self._assignment.side_by_side)
            case "attachment" | "bug_report":
                recorder.take_chunk(message)
            case "fault" | "devices" | "result":
                if isinstance(record := record_in(message), Result):
                    if not self._owed.pop(record.test.id, None):
                        return
                    self.activity, line.own_time = None, Stopwatch()
                recorder.take(record)

    def _supervise(self, line: _Line) -> None:
        child, lost_after = line.child, self._head.spec.lost_after
        to_start = 0 if line.has_spoken else self._head.launcher.start_seconds
        if child.returncode is not None:
            self._on_end(line)
        elif line.complaint:
            if (waited := line.since_hang_up.seconds()) > GRACE_SECONDS:
                child.kill()
            if waited > GRACE_SECONDS + _KILL_SECONDS:
                self._on_end(line)
        elif line.silence.seconds() > max(lost_after, to_start):
            silence = duration(line.silence.seconds())
            self._hang_up(line, "worker.lost", f"the worker was silent for {silence}")
        elif line.own_time.seconds() > line.time_allowed:
            problem = f"the check's own code ran for over {duration(self._timeout)}"
            self._hang_up(line, "check.timeout", f"{problem}, which is the profile's check_timeout")
        elif line.hello and time.monotonic() - line.beaten_at > lost_after / 4:
            line.beaten_at = time.monotonic()
            child.send({"event": "heartbeat"})

    def _hang_up(self, line: _Line, signature: str, problem: str) -> None:
        line.complaint, line.since_hang_up = (signature, problem), Stopwatch()
        line.child.hang_up()

    def _on_end(self, line: _Line) -> None:
        self._line = None
        self._head.contacts.connected.pop(self, None)
        farewell, log = line.farewell, line.child.log
        if not self._owed or (self._halted and not self.activity):
            return
        if farewell and farewell["event"] == "refused":
            self._give_up(self._error(farewell["signature"], farewell["message"]))
        elif self._head.sending and not line.hello:
            self._on_unreached(line)
        elif line.hello and not farewell:
            self._open_search(line, line.hello)
        else:
            died = f"the worker died ({line.child.last_words()})"
            if farewell and (why := farewell["why"]):
                died = f"the worker was stopped, because {why}"
            finding = self._error(*(line.complaint or ("worker.lost", died)))
            if self.activity:
                self._lose_one(finding, log)
            elif len(self._owed) == line.owed_at_start:  # it would get nowhere again
                self._lose_the_rest(finding, log)

    def _on_unreached(self, line: _Line) -> None:
        said = "it gave no answer" if line.complaint else line.child.last_words()
        launcher, now = self._head.launcher, time.monotonic()
        finding = self._error(*why_unreached(launcher.python, launcher.explain(self._host, said)))
        if launcher.is_nearly_free(self._host, said, now - (self._trying_since or now)):
            self._start_at = now + RETRY_SECONDS
        elif finding.signature == UNREACHABLE and not self._has_retried:  # sshd drops a few logins
            self._has_retried, self._start_at = True, now + RETRY_SECONDS
        else:
            self._give_up(finding, line.child.log)

    def _open_search(self, line: _Line, hello: Hello) -> None:
        test = self._owed[self._test_in_hand()]
        evidence = self._head.recorder.evidence_for(test)
        self._last_moments.attach(evidence)
        how = "the connection ended"
        if line.complaint:
            how = f"nothing was heard for {duration(line.silence.seconds())}"
        if line.child.log.strip():
            evidence.text("worker-and-launcher.log", line.child.log)
        loss = Loss(self._host, how, bool(self.activity) and ordering.may_load(test.module))
        lenient = self._assignment.profile.lenient_gates
        head = self._head
        head.contacts.lost[self._host] = head.contacts.heard[self._host]
        listen = partial(head.board.add, on_news=self._on_news)
        self.lost_server = Reconnect(
            loss, hello, head.launcher, head.contacts, head.dead_after, lenient, listen
        )

    def _close_search(self, lost_server: Reconnect, finding: Finding) -> None:
        self.lost_server = None
        self._losses += 1
        came_back = lost_server.loss.found == "same_boot"
        if lost_server.log:
            evidence = self._head.recorder.evidence_for(self._owed[self._test_in_hand()])
            evidence.text(
                "last-kernel.log" if came_back else "previous-boot-kernel.log", lost_server.log
            )
        self._lose_one(finding)
        if not came_back or self._losses >= _MOST_LOSSES:
            not_run = self._error(CUT_SHORT, "not judged, because the server was lost")
            self._give_up(not_run if finding.severity == "fail" else finding)

    def _test_in_hand(self) -> str:
        in_hand = self.activity.test if self.activity else None
        return in_hand if in_hand and in_hand in self._owed else next(iter(self._owed))

    def _lose_one(self, finding: Finding, log: str = "") -> None:
        since = self.activity.since if self.activity else time.time()
        test, self.activity = self._owed.pop(self._test_in_hand()), None
        self._head.recorder.record_loss(test, finding, since, log)

    def _lose_the_rest(self, finding: Finding, log: str) -> None:
        self._head.recorder.record_not_run(list(self._owed.values()), finding, log)
        self._owed.clear()

    def _give_up(self, finding: Finding, log: str = "") -> None:
        self._carry_over.gone = finding
        self._lose_the_rest(finding, log)

    def _error(self, signature: str, problem: str) -> Finding:
        return Finding("error", signature, f"{self._host}: {problem}", [self._host])
