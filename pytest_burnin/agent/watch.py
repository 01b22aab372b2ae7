"""The watch: follows every GPU and the kernel log for as long as the agent lives."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from pytest_burnin.agent.kernel_watch import KernelWatch
from pytest_burnin.agent.recording import Recording
from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.diagnosis.run_events import Charge, RunEvents
from pytest_burnin.formats.kernel_log import KernelLog
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.clock import timestamp

_TOO_NEAR_SHUTDOWN = 2  # degrees, in two samples running


class _Sampler:
    def __init__(self, supervisor: Supervisor, gpu: Message, interval: float) -> None:
        self.gpu = gpu
        self.uuid: str = gpu["uuid"]
        self.child = supervisor.start_resident([sys.executable, "-m", "pytest_burnin.probes"])
        self.child.send({"follow": self.uuid, "interval": interval})
        self.silence = Stopwatch()
        self.latest: Message | None = None


class Watch:
    def __init__(self, supervisor: Supervisor, orders: Message) -> None:
        self._supervisor = supervisor
        self._orders = orders
        self.events = RunEvents.from_json(orders["events"])
        self._heard = KernelLog(self.events.heard)
        self._kernel = KernelWatch(self.events)
        self._whole_run = Recording(orders["interval"])
        self._recordings = [self._whole_run]
        self._phases: dict[str, tuple[str | None, float]] = {}
        self._from_samples: dict[tuple[str, str], Charge] = {}
        self._before_the_load: set[Charge] = set()
        for line in self._kernel.read_backlog():
            self._whole_run.add_line(line)
        self._samplers = [
            _Sampler(supervisor, gpu, orders["interval"])
            for gpu in orders["gpus"]
            if not gpu["fault"]
        ]
        supervisor.after_each_tick = self.update

    def wait_until_listening(self) -> None:
        """An Xid that comes before a sampler has registered is never delivered."""
        patience = Stopwatch()
        while patience.seconds() < self._orders["probe_timeout"] and any(
            not sampler.latest and sampler.child.returncode is None for sampler in self._samplers
        ):
            self._supervisor.tick()

    def update(self) -> None:
        for line in self._kernel.new_lines():
            for recording in self._recordings:
                recording.add_line(line)
        for sampler in self._samplers:
            silence = sampler.silence.seconds()
            for recording in self._recordings:
                summary = recording.summaries[sampler.uuid]
                summary.longest_silence = max(summary.longest_silence, silence)
            while sampler.child.messages:
                self._take(sampler, sampler.child.messages.popleft())
            if sampler.child.returncode is not None:
                died = f"their listener died: {sampler.child.last_words()}"
                self.events.deaf.setdefault(sampler.uuid, died)
            elif silence > self._orders["probe_timeout"]:
                self.events.deaf.setdefault(sampler.uuid, "the driver stopped answering")

    def _take(self, sampler: _Sampler, message: Message) -> None:
        if message["event"] == "deaf":
            self.events.deaf[sampler.uuid] = message["reason"]
        elif message["event"] == "xid":
            where, code = sampler.gpu["pci"], message["code"]
            self._heard.feed(f"Xid (PCI:{where}): {code}, from NVML's events at {timestamp()}")
            self.events.heard = self._heard.events
        else:
            self.add_sample(sampler.uuid, message["at"], message["sample"])
            for charge in _alarming(sampler, message):
                self._from_samples.setdefault((sampler.uuid, charge.signature), charge)
            sampler.silence, sampler.latest = Stopwatch(), message["sample"]

    def add_sample(self, uuid: str, at: float, sample: Message) -> None:
        phase, since = self._phases.get(uuid, (None, 0))
        for recording in self._recordings:
            recording.add_sample(uuid, at, sample, phase if at >= since else None)

    def set_phase(self, uuid: str, phase: str | None, at: float) -> None:
        self._phases[uuid] = (phase, at)

    @contextmanager
    def recording_a_load(self) -> Iterator[Recording]:
        self.update()
        self._from_samples.clear()
        self._before_the_load = set(self._charges())
        self._recordings.append(Recording(self._orders["interval"]))
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()
            self._phases.clear()

    def faults_since_the_load_began(self) -> list[Charge]:
        """Those that no gate of the profile tolerates."""
        return [charge for charge in self._charges() if charge not in self._before_the_load]

    def _charges(self) -> list[Charge]:
        orders = self._orders
        charges = self.events.charges(orders["gpus"], orders["foreign"])
        lost = {charge.uuid for charge in charges if charge.signature in ("xid.79", "gpu.lost")}
        charges += [
            charge
            for charge in self._from_samples.values()
            if charge.signature != "gpu.lost" or charge.uuid not in lost
        ]
        return [c for c in charges if c.severity == "fail" and c.gate in ("", *orders["at_zero"])]

    def report(self, with_history: bool = False) -> Message:
        self.update()
        report = {"events": asdict(self.events), "earlier": self._kernel.earlier}
        return report | (self._whole_run.evidence(self.events.log_problem) if with_history else {})


def _alarming(sampler: _Sampler, message: Message) -> Iterator[Charge]:
    def charge(gate: str, signature: str, text: str) -> Charge:
        return Charge(gate, "fail", signature, text, sampler.uuid, "")

    now, before, fault = message["sample"], sampler.latest or {}, message["fault"]
    if fault and fault["severity"] == "fail":
        yield charge("", fault["signature"], fault["message"])
    margins = [sample.get("to_shutdown") for sample in (before, now)]
    if all(margin is not None and margin <= _TOO_NEAR_SHUTDOWN for margin in margins):
        text = f"it reached {now['temperature']} C, at the edge of thermal shutdown"
        yield charge("", "thermal.shutdown", f"{text}, so its load was stopped; check its cooling")
    was, errors = before.get("ecc_uncorrected"), now["ecc_uncorrected"]
    if was is not None and errors is not None and errors > was:
        text = f"its count of uncorrected ECC errors rose to {errors} under load"
        yield charge("ecc.uncorrected", "ecc.uncorrected", text)
