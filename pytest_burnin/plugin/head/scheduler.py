"""Runs the servers side by side, as fast as the inventory's power allows."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pytest_burnin.launch.child import TICK_SECONDS, stop
from pytest_burnin.plugin.head.progress import Progress, Tallies
from pytest_burnin.plugin.head.worker_handle import GRACE_SECONDS, Lane
from pytest_burnin.plugin.head.worker_pool import CarryOver, WorkerPool
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.spec.inventory import Delivered

Phases = Sequence[Sequence[Assignment]]  # one after another; within one, side by side


@dataclass(frozen=True)
class Pace:
    total: int
    per_feed: int | None
    ramp: float  # seconds between two starts
    lanes_each: int


class _Server:
    def __init__(self, host: str, phases: Phases, lanes: int, head: WorkerPool) -> None:
        self.host = host
        self.lanes: list[Lane] = []
        self._phases = deque(deque(phase) for phase in phases)
        self._most_lanes = lanes
        self._head = head
        self._carry_over = CarryOver(host, head.recorder)

    @property
    def done(self) -> bool:
        return not self.lanes and not self._phases

    def halt(self) -> None:
        self._phases.clear()
        for lane in self.lanes:
            lane.halt()

    def advance(self) -> None:
        for lane in self.lanes:
            lane.advance()
        self.lanes = [lane for lane in self.lanes if not lane.done]
        while self._phases and len(self.lanes) < self._most_lanes:
            if self._phases[0]:
                self.lanes.append(
                    Lane(self._phases[0].popleft(), self._head, self._carry_over, self.advance)
                )
                self.lanes[-1].advance()
            elif self.lanes:
                break
            else:
                self._phases.popleft()


class Dispatcher:
    def __init__(
        self,
        servers: Iterable[Delivered],
        work: Callable[[str], Phases],
        pace: Pace,
        head: WorkerPool,
        progress: Progress,
    ) -> None:
        self._waiting: dict[str | None, deque[str]] = {}  # by feed, if feeds are capped
        for server in servers:
            feed = server.feed if pace.per_feed else None
            self._waiting.setdefault(feed, deque()).append(server.host)
        self._work = work
        self._pace = pace
        self._head = head
        self._progress = progress
        self._running: dict[_Server, str | None] = {}
        self._loaded: Counter[str | None] = Counter()
        self._through: set[str] = set()
        self._next_start = 0.0

    def run(
        self,
        should_abort: Callable[[], object],
        should_halt: Callable[[], object],
        meanwhile: Callable[[set[str]], object],
    ) -> None:
        """An abort stops every load at once. After a halt, nothing more is started.

        `meanwhile` is given the servers that are through, while others are not.
        """
        next_round, halted = 0.0, False
        try:
            while (self._waiting or self._running) and not should_abort():
                if should_halt() and not halted:
                    halted = True
                    self._waiting.clear()
                    for server in self._running:
                        server.halt()
                if time.monotonic() >= next_round or len(self._running) == 1:
                    self._go_round()
                    if self._running or self._waiting:
                        meanwhile(self._through)
                    next_round = time.monotonic() + TICK_SECONDS
                if self._waiting and not should_halt() and not should_abort():
                    self._start_next()
                if self._running or self._waiting:
                    self._head.board.listen(self._patience())
            for lane in self._lanes():
                lane.settle_loss()
        finally:
            self._stop_all()

    def _patience(self) -> float:
        until_start = self._next_start - time.monotonic()
        return min(max(until_start, 0), TICK_SECONDS) if self._can_start() else TICK_SECONDS

    def _go_round(self) -> None:
        for server in list(self._running):
            server.advance()
            if server.done:
                self._loaded[self._running.pop(server)] -= 1
                self._through.add(server.host)
        self._head.recorder.sync()
        self._progress.show(self._standing)

    def _can_start(self) -> bool:
        return len(self._running) < self._pace.total and any(map(self._has_room, self._waiting))

    def _has_room(self, feed: str | None) -> bool:
        return not self._pace.per_feed or self._loaded[feed] < self._pace.per_feed

    def _start_next(self) -> None:
        if time.monotonic() < self._next_start or not self._can_start():
            return
        feed = next(filter(self._has_room, self._waiting))
        queue = self._waiting.pop(feed)
        host = queue.popleft()
        if queue:
            self._waiting[feed] = queue  # behind the other feeds, so that the ramp is spread
        server = _Server(host, self._work(host), self._pace.lanes_each, self._head)
        self._running[server] = feed
        self._loaded[feed] += 1
        server.advance()
        self._next_start = time.monotonic() + self._pace.ramp

    def _lanes(self) -> list[Lane]:
        return [lane for server in self._running for lane in server.lanes]

    def _standing(self) -> Tallies:
        lanes = self._lanes()
        return Tallies(
            [lane.activity for lane in lanes if lane.activity and not lane.lost_server],
            waiting=sum(map(len, self._waiting.values())),
            running=len(self._running),
            lost=[lane.lost_server.loss.host for lane in lanes if lane.lost_server],
        )

    def _stop_all(self) -> None:
        lanes = self._lanes()
        stop([lane.child for lane in lanes if lane.child], GRACE_SECONDS)
        self._head.board.close()
        for lane in lanes:
            lane.take_messages()
        self._progress.clear()
