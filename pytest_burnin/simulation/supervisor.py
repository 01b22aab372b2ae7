"""A supervisor whose children are models, and whose ticks move the virtual clock."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from pytest_burnin.agent.supervisor import HostProbes, Supervisor, WorkerGone
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.launch.protocols.agent import FromAgent, ToAgent, Word
from pytest_burnin.launch.protocols.probe import SNAPSHOT, Answer, Question
from pytest_burnin.results.faults import Finding
from pytest_burnin.simulation.hardware import host, nvml
from pytest_burnin.simulation.hardware.gpu import IDLE
from pytest_burnin.simulation.hardware.host import SimulatedKernelLog
from pytest_burnin.simulation.hardware.server import SimulatedServer
from pytest_burnin.simulation.peers import JobPeers, as_a_peer
from pytest_burnin.simulation.processes import Sampler, Workload

_HEARTBEAT_SECONDS = 1.0  # of real time


class SimulatedSupervisor(Supervisor):
    def __init__(self, parent: Parent[FromAgent, ToAgent], server: SimulatedServer) -> None:
        probes = HostProbes(
            boot_id=lambda: server.boot_id,
            counters=lambda: host.counters(server),
            open_log=lambda _: SimulatedKernelLog(server),
            log_problem=lambda: None,
            environment={},
        )
        super().__init__(parent, server.clock, probes)
        self._server = server
        self._samplers: list[Sampler] = []
        self._workloads: list[Workload] = []
        self._interval = 1.0
        self._sample_due = 0.0
        self._peers = JobPeers()
        self._is_at_a_barrier = False

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.clock, longest_step=math.inf)  # a long tick is no Ctrl-Z

    def silence_stopwatch(self) -> Stopwatch:
        return Stopwatch(self.clock, longest_step=0)  # samples are far apart, and never late

    def _idle(self) -> None:
        """Nothing happens between requests."""

    def sample_every(self, interval: float) -> None:
        self._interval = interval
        self._sample_due = self._server.clock.elapsed

    @contextmanager
    def operation(self) -> Iterator[None]:
        self._last_heartbeat = time.monotonic()
        self._peers, self._is_at_a_barrier = JobPeers(), False
        self.told.clear()
        try:
            yield
        finally:
            self._workloads = []
            for gpu in self._server.gpus.values():
                gpu.draw = IDLE

    def emit(self, message: FromAgent) -> None:
        if message["event"] == "at_barrier":
            self._is_at_a_barrier = True
            message = {**message, "shared": {"peers": as_a_peer(self._server)}}
        super().emit(message)

    def hear(self) -> Word:
        """The worker's next word. The virtual clock stands still until it comes."""
        while not self._parent.has_spoken(_HEARTBEAT_SECONDS):
            self.emit({"event": "heartbeat", "vitals": self.vitals()})
        if not (word := self._parent.receive()) or "operation" in word:
            raise WorkerGone
        return word

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        cpus: Sequence[int] = (),
        speaks: bool = True,
    ) -> Workload:
        assert env, f"{argv} is no workload"
        self._workloads.append(Workload(self._server, env, lambda: self._peers))
        return self._workloads[-1]

    def start_resident(self, argv: Sequence[str]) -> Sampler:
        self._samplers.append(Sampler(self._server))
        return self._samplers[-1]

    def probe(
        self, question: Question[Answer], gpus: Sequence[Message], seconds: float
    ) -> list[Answer | Finding]:
        assert question is SNAPSHOT
        return [cast(Answer, nvml.snapshot(self._server.gpus[gpu["uuid"]])) for gpu in gpus]

    def wait(self, seconds: float) -> None:
        end = self._server.clock.elapsed + seconds
        while self._server.clock.elapsed < end:
            self.tick(end)

    def tick(self, no_later_than: float = math.inf) -> None:
        if self._is_at_a_barrier:
            self._is_at_a_barrier, word = False, self.hear()
            self._peers = JobPeers(*word["shared"].get("peers", ()))
            self.told.append(word)
            return
        # Time stands still until the agent has heard all that was said.
        if not any(workload.messages for workload in self._workloads):
            self._advance(min(no_later_than, self._sample_due, *(w.due for w in self._workloads)))
        self.after_each_tick()
        if time.monotonic() - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            while self._parent.has_spoken():
                # A "stop" comes by the real clock. The model knows when its partners end.
                self.hear()
            self.emit({"event": "heartbeat", "vitals": self.vitals()})

    def _advance(self, moment: float) -> None:
        self._server.pass_time_until(moment)
        if moment >= self._sample_due:
            self._sample_due = moment + self._interval
            for sampler in self._samplers:
                sampler.sample()
        for workload in self._workloads:
            workload.resume()
