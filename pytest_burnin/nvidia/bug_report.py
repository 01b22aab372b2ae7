"""Runs `nvidia-bug-report.sh`. Whatever goes wrong is said in the reply, and is never a fault."""

from __future__ import annotations

import base64
import gzip
import os
from collections.abc import Callable, Sequence

from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import BugReport
from pytest_burnin.nvidia.bug_report_files import SCRIPT
from pytest_burnin.probes import accelerators, host, privileged

_MOST_BYTES = 64 * 2**20
_GZIP = b"\x1f\x8b"
_KILLED = (-9, 137)
_BLACKWELL = 10  # its compute capability
_ERASING_TOOLS = ("mst", "mlxreg")  # with which the script finds a switch, and clears its log
_LEFT_TO_A_PERSON = (
    "it was not run, because it erases the flash log of NVLink 5 switches once it has copied it; "
    f"run `sudo {SCRIPT}` on the server by hand, let it finish, and keep its file"
)


def take_bug_report(
    prefix: Sequence[str], meanwhile: Callable[[], object], gpus: Sequence[Message] = ()
) -> BugReport:
    """`gpus` are the identities of the GPUs under test."""
    if all(map(privileged.is_installed, _ERASING_TOOLS)) and _may_have_nvlink5_switches(gpus):
        return {"log": "", "problem": _LEFT_TO_A_PERSON}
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
    elif answer.timed_out or answer.status in _KILLED:
        problem = f"{SCRIPT} was stopped; it is given {privileged.BUG_REPORT_SECONDS} seconds"
    elif answer.status != 0 or not log:
        problem = f"{SCRIPT} failed: {answer._replace(output=b'').why}"
        if not is_root and not log:
            problem += f". It needs root: {_way_to_root(prefix)}"
    return {"log": base64.b64encode(log).decode(), "problem": problem}


def _may_have_nvlink5_switches(gpus: Sequence[Message]) -> bool:
    """Where this account cannot see them, only a sign of another design rules them out."""
    if (has_them := accelerators.has_nvlink5_switches()) is not None:
        return has_them
    return not host.nvswitches_on_the_bus() and not any(
        # A Grace's switches are in trays of their own, and a card has none.
        gpu["capability"][0] < _BLACKWELL or gpu["c2c"] or not (gpu["nvlinks"] or gpu["fabric"])
        for gpu in gpus
        if gpu["capability"] and not gpu.get("fault")
    )


def _way_to_root(prefix: Sequence[str]) -> str:
    ways = [] if prefix else ["give the inventory's launcher a 'privileged' prefix"]
    if rule := privileged.sudoers_rules().get("bug_report"):
        ways.append(f"add to sudoers: {rule}")
    return ", and ".join(ways) or "no sudoers line is safe, as this account could replace it"
