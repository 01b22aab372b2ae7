"""What a server that was lost, and is back, can say of what happened to it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import host, kernel_log

_MOST_LINES = 5000


def birth(pid: int) -> str | None:
    """With the boot, it tells a process from any later one of the same id."""
    stat = host.read(Path(f"/proc/{pid}/stat"))
    return stat and stat.rpartition(")")[2].split()[19]


def introduce(privileged: Sequence[str], scratch: str, worker: int) -> Message:
    """What a later keeper needs in order to testify, and to clear up after this process."""
    records = kernel_log.read_all(privileged)
    return {
        "hostname": socket.gethostname(),
        "boot": host.boot_id(),
        "time": time.time(),
        "logged_to": records[-1].sequence if records else None,
        "scratch": scratch,
        "keeper": (os.getpid(), birth(os.getpid())),
        "worker": (worker, birth(worker)),
    }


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


def look_back(mark: Message, boot: str | None, privileged: Sequence[str]) -> Message:
    """The time may be weeks, so no line is left out. `this_boot` is the log since a reboot."""
    testimony = testify(mark, boot, privileged)
    if not testimony["rebooted"] and mark["logged_to"] is None:
        return testimony
    records = kernel_log.read_all(privileged)
    if testimony["rebooted"]:
        return testimony | {"this_boot": "\n".join(record.line for record in records)}
    since = "\n".join(record.line for record in records if record.sequence > mark["logged_to"])
    return testimony | {"since": since, "log": since or testimony["log"]}


def _time_of(line: str) -> float:
    try:
        return datetime.strptime(line.partition(" ")[0], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
    except ValueError:
        return 0
