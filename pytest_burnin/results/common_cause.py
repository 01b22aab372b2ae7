"""A fault that many parts show is blamed on what they share, and condemns none of them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from pytest_burnin.nvidia.xids import NVLINK_FAULT
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.parts import Part

FLEET_SPEED = "fleet.speed"  # the gate that judges by the `healthy` figures of the others
_SUSPECTS = {
    r"slowdown\.thermal|thermal\.shutdown": "the cooling",
    r"slowdown\.brake": "the power feeds",
    rf"nvlink\.\w+|{NVLINK_FAULT}": "the NVLink switches",
}
_SPEED_FLOOR = re.compile(r"compute\.(worst_)?tflops\.\w+|memory\.bandwidth")


def under_a_slow_fleet(findings: Sequence[Finding]) -> list[Finding]:
    """One server's findings, with the fleet's error in the place of each floor that it explains."""
    fleets = next((each for each in findings if each.signature == FLEET_SPEED), None)
    return [
        fleets if fleets and f.severity == "error" and _SPEED_FLOOR.fullmatch(f.signature) else f
        for f in findings
    ]


def is_most(count: int, whole: int) -> bool:
    """For faults that are known to have a shared cause, such as heat."""
    return count >= 2 and 2 * count > whole


def is_all(count: int, whole: int, least: int = 2) -> bool:
    """For faults that are usually a part's own, where one healthy part clears what they share."""
    return count >= max(least, whole)


def no_server_is_blamed(why: str, suspects: str, example: str) -> str:
    return f"{why}, so no server is blamed; look at {suspects} first. {example}"


def blame(group: str, why: str, suspects: str, example: Finding) -> Finding:
    said = no_server_is_blamed(why, suspects, example.message)
    return Finding("fail", example.signature, f"{group}: {said}", [Part(group)])


def among_servers(
    findings: Sequence[Finding], hosts: Collection[str], group: str, suspects: str | None = None
) -> dict[str, Finding]:
    """By signature, the failure of the whole `group` that takes the place of its servers'.

    With no `suspects`, only heat, the power brake and NVLink faults can be the group's.
    """
    showing: dict[str, dict[str, Finding]] = defaultdict(dict)
    for finding in findings:
        for host in finding.servers_among(hosts) if finding.severity == "fail" else ():
            showing[finding.signature].setdefault(host, finding)
    shared = {}
    for signature, own in showing.items():
        known = (each for kind, each in _SUSPECTS.items() if re.fullmatch(kind, signature))
        if (suspect := suspects or next(known, None)) and is_most(len(own), len(hosts)):
            why = f"{len(own):,} of its {len(hosts):,} servers show this"
            shared[signature] = blame(group, why, suspect, next(iter(own.values())))
    return shared
