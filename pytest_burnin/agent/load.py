"""One workload on several devices at once, with the state of the server before and after."""

from __future__ import annotations

from pytest_burnin.agent.rank import Rank
from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.launch.child import Stopwatch
from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import host
from pytest_burnin.probes.kernel_log import KernelLog
from pytest_burnin.results.faults import CannotJudge

_EXIT_SECONDS = 20.0  # freeing a large GPU's memory takes a while


def run_load(supervisor: Supervisor, request: Message) -> Message:
    """Each device's ending is sent as an event when it comes; the reply holds the evidence."""
    kernel_log = KernelLog()
    try:
        before = _snapshot(supervisor, request)
        ranks = [
            Rank(supervisor, device, request)
            for device in request["devices"]
            if not before["gpus"].get(device["uuid"], {}).get("fault")
        ]
        _run_together(supervisor, ranks, kernel_log)
        leaving = Stopwatch()
        while leaving.seconds() < _EXIT_SECONDS and any(r.child.returncode is None for r in ranks):
            supervisor.tick()
        after = _snapshot(supervisor, request, ours=[rank.child.pid for rank in ranks])
    finally:
        kernel_text = kernel_log.close()
    logs = {rank.uuid: rank.child.log for rank in ranks}
    return {"before": before, "after": after, "logs": logs, "kernel_log": kernel_text}


def _run_together(supervisor: Supervisor, ranks: list[Rank], kernel_log: KernelLog) -> None:
    watch = Stopwatch()
    released = False
    while running := [rank for rank in ranks if not rank.ending]:
        if not released and all(rank.ready for rank in running):
            released = True
            for rank in running:
                rank.release(watch.seconds())
        supervisor.tick()
        kernel_log.catch_up()
        for rank in running:
            rank.update(watch.seconds())


def _snapshot(supervisor: Supervisor, request: Message, ours: list[int] | None = None) -> Message:
    """A GPU's `fault` is whatever makes a load on it pointless, or its result worthless."""
    uuids = [device["uuid"] for device in request["devices"] if device["kind"] == "gpu"]
    try:
        gpus = supervisor.probe({"uuids": uuids}, request["probe_timeout"]) if uuids else {}
    except CannotJudge as error:
        fault = _error(error.findings[0].signature, str(error))
        gpus = {uuid: {"counters": {}, "fault": fault} for uuid in uuids}
    for state in gpus.values():
        others = [str(pid) for pid in state.get("processes") or () if pid not in (ours or ())]
        if state["fault"]:
            continue
        if state["mig"]:
            state["fault"] = _error("gpu.mig", "MIG is on; turn it off to test the whole GPU")
        elif others:
            state["fault"] = _error(
                "gpu.busy", f"it is in use by process {', '.join(others)}; stop that and run again"
            )
    return {"host": host.counters(), "gpus": gpus}


def _error(signature: str, message: str) -> Message:
    return {"severity": "error", "signature": signature, "message": message}
