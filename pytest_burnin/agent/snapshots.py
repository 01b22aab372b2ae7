"""The counters and state of the host and its GPUs, at one moment."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.agent.monitor import Monitor
from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import Snapshot
from pytest_burnin.launch.protocols.probe import SNAPSHOT, GpuSnapshot
from pytest_burnin.nvidia import smi_values
from pytest_burnin.results.faults import Finding


def take_snapshot(
    supervisor: Supervisor,
    identities: Sequence[Message],
    timeout: float,
    privileged: Sequence[str] | None = None,
    monitor: Monitor | None = None,
) -> Snapshot:
    """Each GPU is read by its own process, so one that hangs the driver silences no other.

    That is its sampler, or a new probe if it has none that answers.
    nvidia-smi is slow, and is asked only if there is a `privileged` prefix, even an empty one.
    """
    sampled = monitor.snapshots([gpu["uuid"] for gpu in identities], timeout) if monitor else {}
    rest = {gpu["uuid"]: gpu for gpu in identities if gpu["uuid"] not in sampled}
    answers = supervisor.probe(SNAPSHOT, list(rest.values()), timeout)
    for uuid, answer in zip(rest, answers, strict=True):
        sampled[uuid] = _unanswered(answer) if isinstance(answer, Finding) else answer
    gpus = {gpu["uuid"]: sampled[gpu["uuid"]] for gpu in identities}
    snapshot: Snapshot = {
        "at": supervisor.clock.monotonic(),
        "host": supervisor.probes.counters(),
        "gpus": gpus,
    }
    if privileged is not None:
        smi_values.fill_in(gpus, identities, privileged, meanwhile=supervisor.tick)
    return snapshot


def _unanswered(why: Finding) -> GpuSnapshot:
    fault = {"severity": why.severity, "signature": why.signature, "message": why.message}
    return {"counters": {}, "state": {}, "unread": {}, "fault": fault}
