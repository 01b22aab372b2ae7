"""Servers whose loads share a barrier and, if they are one job, a fate."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping

from pytest_burnin.diagnosis.crashes.ending import Ending
from pytest_burnin.launch.messages import Message
from pytest_burnin.targets.connection import Connection

_PARTNERS_GRACE_SECONDS = 3.0  # for those that are about to report an error of their own


class Crew:
    """Each server's thread tells it what that server's agent says."""

    def __init__(
        self, connections: Mapping[str, Connection], jobs: Mapping[str, Message] | None = None
    ) -> None:
        self.endings: dict[tuple[str, str], Ending] = {}  # by host and device
        self.got_going = False  # some rank made progress, so the job could at least be set up
        self._connections = connections
        self._jobs = jobs
        self._running = set(connections)
        self._waiting: set[str] = set()
        self._broken_at: float | None = None
        self._lock = threading.Lock()

    def orders_for(self, host: str) -> Message:
        return {"with_other_servers": True, "job": self._jobs and self._jobs[host]}

    def hear(self, host: str, event: Message) -> None:
        with self._lock:
            if event["event"] == "at_barrier":
                self._waiting.add(host)
                self._release()
            elif event["event"] == "progress":
                self.got_going = True
            elif event["event"] == "ended":
                self.endings[host, event["uuid"]] = ending = Ending(**event["ending"])
                if ending.cause != "returned":
                    self._break()
            if self._broken_at and time.monotonic() - self._broken_at > _PARTNERS_GRACE_SECONDS:
                self._connections[host].tell("stop")

    def leave(self, host: str, finished: bool) -> None:
        with self._lock:
            if not finished:
                self._break()
            self._running.discard(host)
            self._release()

    def _break(self) -> None:
        if self._jobs:
            self._broken_at = self._broken_at or time.monotonic()

    def _release(self) -> None:
        if self._running <= self._waiting and not self._broken_at:
            for host in self._running:
                self._connections[host].tell("go")
            self._waiting.clear()
