"""What befell a server while no run was watching it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_burnin.diagnosis.lost_server import was_shut_down_in_order
from pytest_burnin.diagnosis.makeup import Makeup
from pytest_burnin.diagnosis.run_events import Charge, RunEvents
from pytest_burnin.diagnosis.wording import counted
from pytest_burnin.formats.kernel_log import KernelLog

LIFETIME_ECC = "ecc_uncorrected_ever"

_REBOOTED = (
    "it rebooted, and its kernel log shows no orderly shutdown; "
    "if that was meant, void this ticket, and next time say so first with `burnin repair rebooted`"
)


@dataclass
class Mark:
    """How far a server has been watched. The next run answers for all that came after."""

    boot: str | None = None
    logged_to: int | None = None  # the kernel log's last record that was judged
    time: float = 0
    ecc: dict[str, float] = field(default_factory=dict)  # uncorrected errors in its life, by UUID
    makeup: Makeup = field(default_factory=dict)
    may_have_rebooted: bool = False  # for a reason that is known


def charges_since(
    mark: Mark,
    testimony: Mapping[str, Any],
    gpus: Sequence[Mapping[str, Any]],
    ecc: Mapping[str, float],
    judged: Collection[str],
) -> Iterator[Charge]:
    """`judged` holds the gates that allow no such event."""
    parser = KernelLog()
    for line in testimony.get("since", "").splitlines():
        parser.feed(line)
    logged = RunEvents(logged=parser.events).charges(gpus, [])
    charges = [each for each in logged if each.severity == "fail" and each.gate in judged]
    for uuid, count in ecc.items() if "ecc.uncorrected" in judged else ():
        if (rise := int(count - mark.ecc.get(uuid, count))) > 0:
            said = counted(rise, "uncorrected ECC error")
            charges.append(Charge("ecc.uncorrected", "fail", "ecc.uncorrected", said, uuid, ""))
    is_explained = mark.may_have_rebooted or was_shut_down_in_order(testimony.get("since", ""))
    if testimony.get("rebooted") and not is_explained and not charges:
        charges.append(Charge("", "fail", "server.rebooted", _REBOOTED, None, ""))
    return (replace(each, message=f"between runs: {each.message}") for each in charges)
