"""Serves one worker's requests, one at a time, until the worker hangs up or dies."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from pytest_burnin.agent import network
from pytest_burnin.agent.after_loss import introduce, look_back
from pytest_burnin.agent.commands import run_command
from pytest_burnin.agent.discovery import discover, start_cuda, survey
from pytest_burnin.agent.load import run_load
from pytest_burnin.agent.locks import Locks
from pytest_burnin.agent.monitor import Watch
from pytest_burnin.agent.rendezvous import meeting_place
from pytest_burnin.agent.snapshots import take_snapshot
from pytest_burnin.agent.supervisor import Supervisor, WorkerGone
from pytest_burnin.agent.traffic import run_traffic
from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.launch.parcel import unpack
from pytest_burnin.nvidia.bug_report import take_bug_report
from pytest_burnin.probes import host
from pytest_burnin.probes.nic_firmware import nic_firmware
from pytest_burnin.probes.share import share_of_the_machine
from pytest_burnin.results.faults import Fault


class Agent:
    def __init__(self, supervisor: Supervisor, scratch: str) -> None:
        self._supervisor = supervisor
        self._scratch = scratch
        self._locks = Locks()
        self._watch: Watch | None = None

    def serve(self, request: Message) -> Message:
        """Every request restates the locks and the watch, in case this agent replaces another."""
        supervisor = self._supervisor
        privileged = request.get("terms", {}).get("privileged") or ()
        for name, shared in request["locks"].items():
            self._locks.take(name, shared)
        if request["watch"] and not self._watch:
            self._watch = Watch(supervisor, request["watch"], privileged)
            self._watch.wait_until_listening()
        operations: dict[str, Callable[..., Message]] = {
            "lock": dict,
            "hello": partial(introduce, privileged, self._scratch, os.getpid()),
            "look_back": lambda mark: look_back(mark, host.boot_id(), privileged),
            "meeting_place": meeting_place,
            "discover": partial(self._discover, privileged=privileged),
            "survey": partial(survey, supervisor, privileged=privileged),
            "start_cuda": partial(start_cuda, supervisor),
            "available_memory": lambda: {"bytes": host.available_memory()},
            "nic_firmware": nic_firmware,
            "clock": lambda: {"monotonic": time.monotonic()},
            "command": partial(run_command, supervisor),
            "bug_report": lambda: take_bug_report(
                privileged, supervisor.tick, (request["watch"] or {}).get("gpus", ())
            ),
            "ports": network.read_ports,
            "neighbours": partial(network.neighbours, supervisor),
            "discover_fabric": partial(network.discover_fabric, supervisor),
            "switch_counters": partial(network.switch_counters, supervisor),
            "traffic": partial(run_traffic, supervisor),
            "look": partial(self._look, privileged=privileged),
            "load": self._load,
        }
        return operations[request["operation"]](**request["details"])

    def _discover(
        self, processors: int, with_driver: bool, timeout: float, privileged: Sequence[str]
    ) -> Message:
        found = discover(self._supervisor, processors, with_driver, timeout, privileged)
        return {**found, "share": share_of_the_machine()}

    def _look(
        self, gpus: list[Message], timeout: float, with_history: bool, privileged: Sequence[str]
    ) -> Message:
        assert self._watch
        snapshot = take_snapshot(self._supervisor, gpus, timeout, privileged)
        return {"snapshot": snapshot, **self._watch.report(with_history)}

    def _load(self, workload: Message, parcel: str = "", **request: object) -> Message:
        """A `parcel` holds the files of a workload that was written on another machine."""
        assert self._watch
        if parcel:
            unpack(parcel, files := Path(self._scratch, "files"))
            workload["file"] = workload["file"] and f"{files}{workload['file']}"
            workload["path"] = [f"{files}{entry}" for entry in workload["path"]]
        request |= {"workload": workload, "scratch": self._scratch}
        return run_load(self._supervisor, self._watch, request)


def _leave(*_: object) -> None:
    raise WorkerGone


def main() -> None:
    supervisor = Supervisor(Parent())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _leave)
    with contextlib.suppress(WorkerGone), tempfile.TemporaryDirectory(prefix="burnin-") as scratch:
        agent = Agent(supervisor, scratch)
        while request := supervisor.next_request():
            try:
                with supervisor.operation():
                    reply = {"value": agent.serve(request)}
            except Fault as fault:
                reply = {"finding": asdict(fault.findings[0])}
            supervisor.emit({"event": "reply", **reply})


if __name__ == "__main__":
    main()
