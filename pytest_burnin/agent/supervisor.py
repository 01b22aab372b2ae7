"""Starts the agent's children, and ends them all when the worker goes away."""

from __future__ import annotations

import select
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from pytest_burnin.launch.child import Child, Stopwatch, attend, stop
from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.results.faults import CannotJudge

_HEARTBEAT_SECONDS = 1.0


class WorkerGone(BaseException):
    """Not an `Exception`, so that nothing on the way out can swallow it."""


class Supervisor:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._children: list[Child] = []
        self._last_heartbeat = 0.0

    def emit(self, message: Message) -> None:
        try:
            self._parent.send(message)
        except BrokenPipeError:
            raise WorkerGone from None

    @contextmanager
    def operation(self) -> Iterator[None]:
        """No process that is started inside outlives it."""
        self._last_heartbeat = time.monotonic()
        try:
            yield
        finally:
            stop(self._children)
            self._children = []

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        cpus: Sequence[int] = (),
        speaks: bool = True,
    ) -> Child:
        child = Child(argv, env=env, bound=True, cpus=cpus, speaks=speaks)
        self._children.append(child)
        return child

    def tick(self) -> None:
        attend(self._children)
        # The worker says nothing while it waits for a reply, so input can only be its end.
        if select.select([self._parent], [], [], 0)[0]:
            raise WorkerGone
        if time.monotonic() - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            self.emit({"event": "heartbeat"})

    def finishes(self, child: Child, seconds: float) -> bool:
        watch = Stopwatch()
        while child.returncode is None and watch.seconds() < seconds:
            self.tick()
        return child.returncode is not None

    def probe(self, request: Message, seconds: float) -> Message:
        child = self.start([sys.executable, "-m", "pytest_burnin.probes"])
        child.send(request)
        self.finishes(child, seconds)
        child.kill()
        if child.messages:
            return child.messages[0]
        if child.returncode is None:
            raise CannotJudge(
                f"the NVIDIA driver did not answer in {seconds:g}s; look at the kernel log",
                signature="driver.hung",
            )
        raise CannotJudge(
            f"the NVIDIA driver could not be read: {child.last_words()}", signature="driver.broken"
        )
