"""What a server that was lost, and is back, can say of what happened to it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import kernel_log

_MOST_LINES = 5000


def testify(earlier: Message | None, boot: str | None, privileged: Sequence[str]) -> Message:
    """`earlier` is the hello of the keeper that was lost. `since` is the log from then on."""
    if earlier is None:
        return {}
    if earlier["boot"] and boot and earlier["boot"] != boot:
        log, problem = kernel_log.previous_boot(privileged)
        since = [line for line in log.splitlines() if _time_of(line) >= earlier["time"]]
        return {"rebooted": True, "log": log or f"({problem})", "since": "\n".join(since)}
    if (logged_to := earlier["logged_to"]) is None:
        return {"rebooted": False, "log": "(the kernel log cannot be read)", "since": ""}
    lines = [
        record.line for record in kernel_log.read_all(privileged) if record.sequence > logged_to
    ]
    log = "\n".join(lines[:_MOST_LINES])
    return {"rebooted": False, "log": log or "The kernel logged nothing.", "since": log}


def _time_of(line: str) -> float:
    try:
        return datetime.strptime(line.partition(" ")[0], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
    except ValueError:
        return 0
