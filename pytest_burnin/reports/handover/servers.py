"""Each server's standing, parts and firmware."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from pytest_burnin.diagnosis.hardware.as_built import Makeup
from pytest_burnin.diagnosis.hardware.firmware import Image
from pytest_burnin.diagnosis.hardware.versions import OF_A_GPU
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.parts import last_seen
from pytest_burnin.ledger.state import Standing, Ticket
from pytest_burnin.reports.handover.sources import Source, latest_pass
from pytest_burnin.results.clock import timestamp
from pytest_burnin.spec.layer import LEVELS, Level

PART_KEYS = ("part", "model", "serial", "uuid", "firmware", "inforom")

_OF_A_GPU = ("serial", "uuid", "model", *OF_A_GPU)
_OF_THE_HOST = {"bios": "BIOS", "driver": "driver"}

Part = dict[str, str]


class RackFirmware:
    """What L11 reads and a server's makeup leaves out: kernels, and the switches' firmware."""

    def __init__(self) -> None:
        self.kernels: dict[str, str] = {}
        self.switches: dict[tuple[str, str], Part] = {}

    def add(self, source: Source) -> None:
        report = source.report
        results = (r for r in report.results if r.test.gate == "firmware.versions")
        for image in (Image.of(ballot) for result in results for ballot in result.ballots):
            if image.version and image.sort.kind == "kernel":
                self.kernels[image.owner] = image.version
            elif image.version and image.owner not in report.members:
                self.switches[report.target, image.part] = {
                    "rack": report.target,
                    "part": image.part,
                    "model": image.sort.model,
                    "firmware": image.version,
                }


def describe_server(
    ledger: Ledger, server: Standing, hours: dict[str, float] | None, kernel: str | None
) -> dict[str, Any]:
    """Only a delivered server has `hours`."""
    campaign, mark = ledger.campaign, last_seen(ledger, server.host)
    equipment, parts = _parts_of(mark.makeup if mark else {})
    status = "delivered" if hours else "retired" if server.retired else "not delivered"
    return {
        "status": status,
        "why": "" if hours else _why_not(campaign, server),
        "stage": server.stage,
        "attributes": server.attributes,
        "levels": {level: _at_level(campaign, server, level) for level in LEVELS},
        "clean_hours": hours,
        "equipment": equipment,
        "parts": parts + ([_part("kernel", firmware=kernel)] if kernel else []),
    }


def _part(name: str, **known: str) -> Part:
    return dict.fromkeys(PART_KEYS, "") | {"part": name, **known}


def _parts_of(makeup: Makeup) -> tuple[dict[str, str], list[Part]]:
    equipment, others = {}, []
    gpus: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in makeup.items():
        slot, _, what = key.rpartition(" ")
        if what == "firmware" or key in _OF_THE_HOST:
            others.append(_part(_OF_THE_HOST.get(key, slot), firmware=value))
        elif slot.startswith("GPU ") and what in _OF_A_GPU:
            gpus[slot]["firmware" if what == "vbios" else what] = value
        else:
            equipment[key] = value
    slots = sorted(gpus, key=lambda slot: (len(slot), slot))  # module 2 before module 10
    return equipment, [*(_part(slot, **gpus[slot]) for slot in slots), *others]


def _at_level(campaign: Campaign, server: Standing, level: Level) -> dict[str, Any] | None:
    """Its latest pass or, if it has failed since or never passed, how its last try ended."""
    tried = [report for report in server.reports if campaign.reports[report].level == level]
    if not tried:
        return None
    has_failed = server.reports[tried[-1]] in ("fail", "parked")
    report = (None if has_failed else latest_pass(campaign, server, level)) or tried[-1]
    record, result = campaign.reports[report], server.reports[report]
    verdict = "incomplete" if result == "clean" else result
    return {"result": verdict, "run": record.run, "time": timestamp(record.time)}


def _why_not(campaign: Campaign, server: Standing) -> str:
    def told(ticket: Ticket) -> str:
        return f"ticket {ticket.id}, {ticket.signatures[0]} in {ticket.part}"

    if decision := server.retired:
        return f"retired by {decision.by}: {decision.reason}"
    if server.tickets:
        return "in repair: " + "; ".join(told(campaign.tickets[id]) for id in server.tickets)
    if server.parked_by:
        return "it waits for " + "; ".join(told(campaign.tickets[id]) for id in server.parked_by)
    if server.errors:
        return f"its last run could not judge it: {server.error}"
    if server.stage != "ready":
        return f"it has not passed {server.stage.upper()}"
    if server.rechecks:
        return f"it must take {server.rechecks[0][0].upper()} again"
    return "it passed every level, and is not part of this delivery"
