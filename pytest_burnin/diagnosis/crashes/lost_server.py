"""Decides what it means that a server stopped answering. Only evidence condemns it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pytest_burnin.diagnosis.telemetry.hardware_events import charges_in
from pytest_burnin.results.faults import Finding, Severity
from pytest_burnin.results.numbers import counted, duration

# silent: the host itself gave no answer. unknown: the launcher cannot tell what became of it.
Found = Literal["same_boot", "rebooted", "silent", "unknown"]

CALL_SECONDS = 120.0

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 20.0
_ORDERLY = re.compile(
    r"systemd-shutdown\[1\]|reboot: (Restarting system|Power down)"
    r"|systemd-logind\S*: System is (rebooting|powering down|halting|shutting down)"
)


@dataclass
class Loss:
    host: str
    how: str  # the connection ended
    under_load: bool
    found: Found = "unknown"
    waited: float = 0  # for it to return
    kernel_log: str = ""  # of the boot in which it was lost, since the worker started if known
    others_lost: int = 0  # in the same moment
    others_answer: bool = True

    @property
    def pause(self) -> float:
        """Before it is called again."""
        return min(max(self.waited / 4, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def take_answer(self, answer: Mapping[str, Any]) -> None:
        self.found = "rebooted" if answer["rebooted"] else "same_boot"
        self.kernel_log = answer["since"]


def was_shut_down_in_order(kernel_log: str) -> bool:
    return bool(_ORDERLY.search(kernel_log))


def judge_loss(loss: Loss, lenient: Collection[str]) -> Finding:
    """`lenient` holds the gates that one kernel event does not fail."""

    def finding(severity: Severity, signature: str, words: str) -> Finding:
        return Finding(severity, signature, f"{loss.host}: {words}", [loss.host])

    lost = f"it was lost{' under load' * loss.under_load} ({loss.how})"
    then = {
        "same_boot": "and came back without a reboot",
        "rebooted": "and had rebooted",
        "silent": f"and did not answer for {duration(loss.waited)}",
        "unknown": f"and could not be reached for {duration(loss.waited)}",
    }[loss.found]
    logged = _fault_in(loss.kernel_log, lenient)
    # Two bad servers can die at the start of the same load. More points to the hall.
    if loss.others_lost > bool(logged):
        company = f"{counted(loss.others_lost, 'other server')} went in the same moment"
        advice = "so look at the power and the network"
        return finding("error", "server.lost_with_others", f"{lost}, {then}; {company}, {advice}")
    if logged:
        return finding("fail", logged[0], f"{lost}, {then}; its kernel had logged: {logged[1]}")
    if loss.found == "rebooted":
        if was_shut_down_in_order(loss.kernel_log):
            return finding(
                "error", "server.restarted", f"{lost}, {then}; it was shut down in order"
            )
        return finding("fail" if loss.under_load else "error", "server.rebooted", f"{lost}, {then}")
    if loss.found == "silent" and loss.under_load and loss.others_answer:
        return finding("fail", "server.dead", f"{lost}, {then}, while other servers did")
    if loss.found == "silent" and not loss.others_answer:
        then += "; no other server was heard from, so it may be the network"
    return finding("error", "server.lost", f"{lost}, {then}")


def _fault_in(log: str, lenient: Collection[str]) -> tuple[str, str] | None:
    for charge in charges_in(log, []):
        if charge.severity == "fail" and charge.gate not in lenient:
            return charge.signature, ": ".join(filter(None, (charge.part, charge.message)))
    return None
