"""One workload on several devices at once, with the state of the server before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pytest_burnin.agent.rank import Rank
from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import host
from pytest_burnin.probes.kernel_log import KernelLog
from pytest_burnin.results.faults import Finding

_EXIT_SECONDS = 20.0  # freeing a large GPU's memory takes a while


def run_load(supervisor: Supervisor, request: Message) -> Message:
    """Each device's ending is sent as an event when it comes; the reply holds the evidence."""
    with contextlib.closing(KernelLog()) as kernel_log:
        before = _snapshot(supervisor, request)
        ranks = [
            Rank(supervisor, device, request)
            for device in request["devices"]
            if not before["gpus"].get(device["uuid"], {}).get("fault")
        ]

        def evidence() -> Message:
            logs = {rank.uuid: rank.child.log for rank in ranks}
            return {"before": before, "logs": logs, "kernel_log": kernel_log.text()}

        faults_sent = -1
        for _ in _run_together(supervisor, ranks):
            kernel_log.catch_up()
            if faults_sent < (faults := sum(rank.faults for rank in ranks)):
                faults_sent = faults  # in case the load is cut short before its reply
                supervisor.emit({"event": "evidence", **evidence()})
        supervisor.wait_for([rank.child for rank in ranks], _EXIT_SECONDS)
        after = _snapshot(supervisor, request, ours=[rank.child.pid for rank in ranks])
        return {**evidence(), "after": after}


def _run_together(supervisor: Supervisor, ranks: list[Rank]) -> Iterator[None]:
    """Yields after each tick."""
    watch = Stopwatch()
    released = False
    while running := [rank for rank in ranks if not rank.ending]:
        if not released and all(rank.ready for rank in running):
            released = True
            for rank in running:
                rank.release(watch.seconds())
        supervisor.tick()
        for rank in running:
            rank.update(watch.seconds())
        yield


def _snapshot(supervisor: Supervisor, request: Message, ours: Sequence[int] = ()) -> Message:
    """A GPU's `fault` is whatever makes a load on it pointless, or its result worthless.

    Each GPU has its own probe, so that one that hangs the driver does not silence the others.
    """
    uuids = [device["uuid"] for device in request["devices"] if device["kind"] == "gpu"]
    answers = supervisor.probe([{"uuid": uuid} for uuid in uuids], request["probe_timeout"])
    gpus: Message = {}
    for uuid, state in zip(uuids, answers, strict=True):
        if isinstance(state, Finding):
            gpus[uuid] = {"counters": {}, "fault": _error(state.signature, state.message)}
        else:
            gpus[uuid] = {**state, "fault": state["fault"] or _unfit(state, ours)}
    return {"host": host.counters(), "gpus": gpus}


def _unfit(state: Message, ours: Sequence[int]) -> Message | None:
    if state["mig"]:
        return _error("gpu.mig", "MIG is on; turn it off to test the whole GPU")
    if others := [str(pid) for pid in state["processes"] or () if pid not in ours]:
        return _error(
            "gpu.busy", f"it is in use by process {', '.join(others)}; stop that and run again"
        )
    return None


def _error(signature: str, message: str) -> Message:
    return {"severity": "error", "signature": signature, "message": message}
