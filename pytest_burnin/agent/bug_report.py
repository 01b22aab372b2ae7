"""Runs `nvidia-bug-report.sh`. Whatever goes wrong is said in the reply, and is never a fault."""

from __future__ import annotations

import base64
import gzip
import os
from collections.abc import Callable, Sequence

from pytest_burnin.launch.messages import Message
from pytest_burnin.probes import privileged
from pytest_burnin.results.bug_reports import SCRIPT

_MOST_BYTES = 64 * 2**20
_GZIP = b"\x1f\x8b"
_KILLED = (None, -9, 137)


def take_bug_report(prefix: Sequence[str], meanwhile: Callable[[], object]) -> Message:
    try:
        command = privileged.bug_report()
    except FileNotFoundError as error:
        return {"log": "", "problem": str(error)}
    is_root = not os.geteuid()
    answer = privileged.Reading(() if is_root else prefix, command).wait(meanwhile)
    log, problem = answer.output, ""
    if log and not log.startswith(_GZIP):  # the server has no gzip
        log = gzip.compress(log)
    if len(log) > _MOST_BYTES:
        log, problem = log[:_MOST_BYTES], f"it is cut off at {_MOST_BYTES // 2**20} MiB"
    elif answer.status in _KILLED and (answer.status or "did not finish" in answer.errors):
        problem = f"{SCRIPT} was stopped; it is given {privileged.BUG_REPORT_SECONDS} seconds"
    elif answer.status != 0 or not log:
        problem = f"{SCRIPT} failed: {answer._replace(output=b'').why}"
        if not is_root and not log:
            problem += f". It needs root: {_way_to_root(prefix)}"
    return {"log": base64.b64encode(log).decode(), "problem": problem}


def _way_to_root(prefix: Sequence[str]) -> str:
    ways = [] if prefix else ["give the inventory's launcher a 'privileged' prefix"]
    if rule := privileged.sudoers_rules().get("bug_report"):
        ways.append(f"add to sudoers: {rule}")
    return ", and ".join(ways) or "no sudoers line is safe, as this account could replace it"
