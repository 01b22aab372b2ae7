"""The head's side of its workers: starts them, holds them to deadlines, and replaces them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

from pydantic import TypeAdapter

from pytest_burnin import __version__
from pytest_burnin.diagnosis.wording import duration
from pytest_burnin.launch.child import Child, Stopwatch, attend, stop
from pytest_burnin.launch.launcher import Launcher, module_command
from pytest_burnin.launch.messages import Message
from pytest_burnin.plugin.assignment import Assignment
from pytest_burnin.plugin.progress import Activity, Progress
from pytest_burnin.plugin.recorder import Recorder
from pytest_burnin.results.faults import Finding
from pytest_burnin.targets.watch import History

parse_history = TypeAdapter(History).validate_python

_SILENCE_SECONDS = 120.0
_LEAST_START_SECONDS = 120.0
_TEARDOWN_GRACE_SECONDS = 6.0


class Relay:
    """What one server's workers have learnt, for those that come after them."""

    def __init__(self) -> None:
        self._history = History()
        self._census_failed = False

    def take(self, message: Message, side_by_side: bool) -> None:
        if message["event"] == "census_failed":
            self._census_failed = True
        elif message["event"] == "history":
            later = parse_history(message)
            # A worker on one GPU has counted only its own share.
            tally = self._history.tally if side_by_side else later.tally
            self._history = History(self._history.events.merged(later.events), tally)

    def brief(self, assignment: Assignment) -> Assignment:
        learnt = {"history": self._history, "census_failed": self._census_failed}
        return assignment.model_copy(update=learnt)


class Lane:
    """One assignment. A worker that is lost costs the test it was in; a new one does the rest."""

    def __init__(
        self, assignment: Assignment, launcher: Launcher, recorder: Recorder, relay: Relay
    ) -> None:
        self._assignment = assignment
        self._launcher = launcher
        self._recorder = recorder
        self._relay = relay
        self._owed = {test.id: test for test in assignment.tests}
        self._timeout = assignment.profile.lengths[assignment.length].check_timeout
        self.activity: Activity | None = None
        self.done = False
        self._start_worker()

    def _start_worker(self) -> None:
        self.worker = Child(
            module_command(self._launcher, self._assignment.target, "pytest_burnin.plugin.worker")
        )
        owed = {"tests": list(self._owed.values())}
        rest = self._relay.brief(self._assignment).model_copy(update=owed)
        self.worker.send({"version": __version__, "assignment": rest.model_dump(mode="json")})
        self._owed_at_start = len(self._owed)
        self._silence, self._own_time = Stopwatch(), Stopwatch()
        self._time_allowed = max(self._timeout, _LEAST_START_SECONDS)

    def take_messages(self) -> None:
        while self.worker.messages:
            self._silence = Stopwatch()
            self._on_message(self.worker.messages.popleft())

    def _on_message(self, message: Message) -> None:
        if message["event"] == "started":
            self.activity = Activity(self._assignment.target, message["test"], time.time())
            self._own_time, self._time_allowed = Stopwatch(), self._timeout
        elif message["event"] == "waited":
            self._time_allowed += message["seconds"]
        elif message["event"] == "progress" and self.activity:
            self.activity.text = message["text"]
        elif message["event"] == "result":
            del self._owed[message["test"]["id"]]
            self.activity, self._own_time = None, Stopwatch()
        self._relay.take(message, self._assignment.side_by_side)
        self._recorder.on_message(message)

    def supervise(self) -> None:
        if self.worker.returncode is not None:
            if self._owed:
                self._replace("worker.lost", f"the worker died ({self.worker.last_words()})")
            else:
                self.done = True
        elif self._silence.seconds() > _SILENCE_SECONDS:
            self._replace("worker.lost", f"the worker was silent for {duration(_SILENCE_SECONDS)}")
        elif self._own_time.seconds() > self._time_allowed:
            self._replace(
                "check.timeout",
                f"the check's own code ran for over {duration(self._timeout)}, "
                "which is the profile's check_timeout",
            )

    def _replace(self, signature: str, problem: str) -> None:
        stuck_in = self.activity
        stop([self.worker], _TEARDOWN_GRACE_SECONDS)
        self.take_messages()
        self.activity = None
        if stuck_in and stuck_in.test in self._owed:
            lost = [stuck_in.test]
        else:  # a worker that got nowhere would get nowhere again
            lost = list(self._owed) if len(self._owed) == self._owed_at_start else []
        finding = Finding("error", signature, f"{self._assignment.target}: {problem}")
        for test_id in lost:
            since = stuck_in.since if stuck_in else time.time()
            self._recorder.record_loss(self._owed.pop(test_id), finding, since, self.worker.log)
        if self._owed:
            self._start_worker()
        else:
            self.done = True


def dispatch(
    assignments: Sequence[Assignment],
    at_once: int,
    launcher: Launcher,
    recorder: Recorder,
    relay: Relay,
    progress: Progress,
    should_stop: Callable[[], object],
) -> None:
    waiting = deque(assignments)
    lanes: list[Lane] = []
    try:
        while (waiting or lanes) and not should_stop():
            while waiting and len(lanes) < at_once:
                lanes.append(Lane(waiting.popleft(), launcher, recorder, relay))
            attend(lane.worker for lane in lanes)
            for lane in lanes:
                lane.take_messages()
                if not should_stop():
                    lane.supervise()
            lanes = [lane for lane in lanes if not lane.done]
            progress.show([lane.activity for lane in lanes if lane.activity])
    finally:
        stop([lane.worker for lane in lanes], _TEARDOWN_GRACE_SECONDS)
        for lane in lanes:
            lane.take_messages()
        progress.clear()
