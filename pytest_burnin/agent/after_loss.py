"""What a server that was lost, and is back, can say of what happened to it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pytest_burnin.diagnosis.wording import counted
from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import host, kernel_log
from pytest_burnin.probes.privileged import MOST_LINES_OF_A_BOOT

_MOST_LINES = 5000
_UNREADABLE = "the kernel log cannot be read"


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
    if _has_rebooted(earlier, boot):
        return _previous_boot(earlier, privileged)
    return _same_boot(earlier, privileged, _MOST_LINES)


def look_back(mark: Message, boot: str | None, privileged: Sequence[str]) -> Message:
    """The time may be weeks, so no line is left out. `this_boot` is the log since a reboot."""
    if not _has_rebooted(mark, boot):
        return _same_boot(mark, privileged, None)
    testimony, records = _previous_boot(mark, privileged), kernel_log.read_all(privileged)
    gaps = filter(None, (testimony["gap"], _gap_in(records, after=-1)))
    this_boot = "\n".join(record.line for record in records)
    return testimony | {"this_boot": this_boot, "gap": "; ".join(gaps)}


def _has_rebooted(earlier: Message, boot: str | None) -> bool:
    return bool(earlier["boot"] and boot and earlier["boot"] != boot)


def _previous_boot(earlier: Message, privileged: Sequence[str]) -> Message:
    """`gap` says why `since` is not all that the kernel logged."""
    log, problem = kernel_log.previous_boot(privileged)
    lines = log.splitlines()
    since = [line for line in lines if _time_of(line) >= earlier["time"]]
    is_cut = len(lines) >= MOST_LINES_OF_A_BOOT and _time_of(lines[0]) > earlier["time"]
    return {
        "rebooted": True,
        "ending_unseen": problem,
        "log": log or f"({problem})",
        "since": "\n".join(since),
        "gap": problem or "only the end of the previous boot's log was read" * is_cut,
    }


def _same_boot(earlier: Message, privileged: Sequence[str], most_lines: int | None) -> Message:
    if (logged_to := earlier["logged_to"]) is None:
        return {"rebooted": False, "log": f"({_UNREADABLE})", "since": "", "gap": _UNREADABLE}
    records = kernel_log.read_all(privileged)
    lines = [record.line for record in records if record.sequence > logged_to]
    since, gap = "\n".join(lines[:most_lines]), _gap_in(records, logged_to)
    log = since or (f"({gap})" if gap else "The kernel logged nothing.")
    return {"rebooted": False, "log": log, "since": since, "gap": gap}


def _gap_in(records: Sequence[kernel_log.Record], after: int) -> str:
    if not records:
        return _UNREADABLE
    lost = records[0].sequence - after - 1
    return f"the kernel has overwritten {counted(lost, 'record')}" if lost > 0 else ""


def _time_of(line: str) -> float:
    try:
        return datetime.strptime(line.partition(" ")[0], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
    except ValueError:
        return 0
