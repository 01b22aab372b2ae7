"""Serves one worker's requests, one at a time, until the worker hangs up or dies."""

from __future__ import annotations

import contextlib
import signal
import tempfile
from dataclasses import asdict

from pytest_burnin.agent.commands import run_command
from pytest_burnin.agent.discovery import discover
from pytest_burnin.agent.load import run_load
from pytest_burnin.agent.locks import Locks
from pytest_burnin.agent.supervisor import Supervisor, WorkerGone
from pytest_burnin.launch.messages import Message, Parent
from pytest_burnin.results.faults import Fault


def _serve(request: Message, supervisor: Supervisor, locks: Locks, scratch: str) -> Message:
    for name, shared in request["locks"].items():
        locks.take(name, shared)
    operation, details = request["operation"], request["details"]
    if operation == "discover":
        return discover(supervisor, **details)
    if operation == "command":
        return run_command(supervisor, **details)
    if operation == "load":
        return run_load(supervisor, {**details, "scratch": scratch})
    if operation == "lock":
        return {}
    raise ValueError(f"unknown operation {operation!r}")


def _leave(*_: object) -> None:
    raise WorkerGone


def main() -> None:
    parent = Parent()
    supervisor, locks = Supervisor(parent), Locks()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _leave)
    with contextlib.suppress(WorkerGone), tempfile.TemporaryDirectory(prefix="burnin-") as scratch:
        while request := parent.receive():
            try:
                with supervisor.operation():
                    reply = {"value": _serve(request, supervisor, locks, scratch)}
            except Fault as fault:
                reply = {"finding": asdict(fault.findings[0])}
            supervisor.emit({"event": "reply", **reply})


if __name__ == "__main__":
    main()
