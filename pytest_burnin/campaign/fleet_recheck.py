"""Compares stored results with those of the whole fleet.

The first pallet is compared only with itself. This condemns nothing: a server that stands out now
takes its level again, and that run judges it, with evidence.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

from pytest_burnin.diagnosis.hardware.firmware import FirmwareVote, Image
from pytest_burnin.gates.fleet import Fleet
from pytest_burnin.gates.gate import Gate
from pytest_burnin.gates.host_parts import HOST_PARTS, check_host_parts
from pytest_burnin.gates.peers import Peers
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.peers import latest_reports, stored_peers
from pytest_burnin.ledger.rejudging import as_judged_now
from pytest_burnin.ledger.report import as_run
from pytest_burnin.plugin import ordering
from pytest_burnin.results.faults import Fault, NotApplicable
from pytest_burnin.results.shipped import FLEET_SPEED
from pytest_burnin.spec.layer import Level
from pytest_burnin.spec.profile import GateSpec, Profile

_Check = Callable[[Fleet, Gate], None]

_AT_ONCE = 1024
_FIRMWARE = "fleet.firmware.versions"
_COMPARISONS = {
    "% below the fleet": Fleet.percent_below,
    "C above the fleet": Fleet.above,
    "devices outvoted": Fleet.outvoted,
}


def take_a_second_look(ledger: Ledger) -> list[str]:
    """Returns a sentence for each server that it sent back."""
    gates, said = ledger.refresh().gates, []
    doubts: dict[Level, list[tuple[str, int, str]]] = {
        "l10": list(_at_l10(ledger)),
        "l11": list(_at_l11(ledger)),
    }
    with ledger.writing() as campaign:
        for level, each in doubts.items() if gates == campaign.gates else ():
            for host, report, message in each:
                if _is_open_to_doubt(ledger, host, report):
                    what = f"it takes {level.upper()} again; beside the whole fleet, {message}"
                    ledger.add("doubted", hosts=[host], level=level, what=what)
                    said.append(f"{host}: {what}")
    return said


def _is_open_to_doubt(ledger: Ledger, host: str, report: int) -> bool:
    """Once for one set of gates, so that a server on the very edge does not go round for ever."""
    server = ledger.campaign.servers[host]
    is_new = server.doubted_under != ledger.campaign.gates
    return server.is_in_play and server.reports.get(report) == "pass" and is_new


def _judges(gate: GateSpec | None) -> bool:
    return bool(gate and gate.is_judged)


def _check_of(name: str, profile: Profile) -> _Check | None:
    """None for a comparison that only a run can make."""
    source = ordering.source_of(name)
    if name == FLEET_SPEED:
        return lambda fleet, gate: gate.check(fleet.below_healthy())
    if not source or source not in profile.gates:
        return None
    if source in HOST_PARTS:
        return check_host_parts
    compare: Any = _COMPARISONS.get(profile.gates[name].unit)
    return (lambda fleet, gate: gate.check(compare(fleet, source))) if compare else None


def _at_l10(ledger: Ledger) -> Iterator[tuple[str, int, str]]:
    campaign = ledger.campaign
    profile = campaign.profile
    checks = {
        name: check
        for name, gate in profile.gates.items()
        if gate.level == "l10" and _judges(gate) and (check := _check_of(name, profile))
    }
    latest = latest_reports(campaign, "l10").items()
    due = [(host, report) for host, report in latest if _is_open_to_doubt(ledger, host, report)]
    sources = {source for name in checks for source in ordering.sources_of(name, profile)}
    for start in range(0, len(due), _AT_ONCE):
        batch = dict(due[start : start + _AT_ONCE])
        reports = [as_judged_now(ledger, report, sources) for report in batch.values()]
        runs = [*stored_peers(ledger, "l10", batch), as_run(reports, campaign.seed)]
        peers = Peers(runs, campaign.unretired)
        for host, report in batch.items():
            fleet = Fleet(peers, host, profile)
            misses = (_miss(fleet, name, check) for name, check in checks.items())
            if message := next(filter(None, misses), None):
                yield host, report, message


def _miss(fleet: Fleet, name: str, check: _Check) -> str | None:
    try:
        with contextlib.suppress(SkipTest, NotApplicable):
            check(fleet, Gate(name, fleet.profile.gates[name], fleet.server, lambda _: None))
    except Fault as fault:
        return fault.findings[0].message
    return None


def _at_l11(ledger: Ledger) -> Iterator[tuple[str, int, str]]:
    gate = ledger.campaign.profile.gates.get(_FIRMWARE)
    if not gate or not _judges(gate) or gate.max:
        return
    source = ordering.source_of(_FIRMWARE)
    runs = stored_peers(ledger, "l11", ())
    results = [r for run in runs for target in run.targets for r in run.results(target, source)]
    vote = FirmwareVote(Image.of(ballot) for result in results for ballot in result.ballots)
    for host, report in latest_reports(ledger.campaign, "l11").items():
        if odd := [ruling for ruling in vote.rulings(host) if ruling.finding]:
            yield host, report, f"{odd[0].image.part}: {odd[0].finding and odd[0].finding.message}"
