"""The counters and state of the host and its GPUs, at one moment."""

from __future__ import annotations

import time
from collections.abc import Sequence

from pytest_burnin.agent.supervisor import Supervisor
from pytest_burnin.launch.messages import Message
from pytest_burnin.nvidia import smi_values
from pytest_burnin.probes import host_counters
from pytest_burnin.results.faults import Finding


def take_snapshot(
    supervisor: Supervisor,
    identities: Sequence[Message],
    timeout: float,
    privileged: Sequence[str] | None = None,
) -> Message:
    """Each GPU has its own probe, so that one that hangs the driver does not silence the others.

    nvidia-smi is slow, and is asked only if there is a `privileged` prefix, even an empty one.
    """
    answers = supervisor.probe([{"snapshot": gpu} for gpu in identities], timeout)
    gpus = {
        gpu["uuid"]: _unanswered(answer) if isinstance(answer, Finding) else answer
        for gpu, answer in zip(identities, answers, strict=True)
    }
    snapshot = {"at": time.monotonic(), "host": host_counters.snapshot(), "gpus": gpus}
    if privileged is not None:
        smi_values.fill_in(gpus, identities, privileged, meanwhile=supervisor.tick)
    return snapshot


def _unanswered(why: Finding) -> Message:
    fault = {"severity": why.severity, "signature": why.signature, "message": why.message}
    return {"counters": {}, "state": {}, "unread": {}, "fault": fault}
