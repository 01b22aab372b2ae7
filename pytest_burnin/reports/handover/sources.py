"""Which of a campaign's stored reports count for the delivered servers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.eligibility import by_rack
from pytest_burnin.ledger.rejudging import as_judged_now
from pytest_burnin.ledger.report import Report
from pytest_burnin.ledger.state import RunRecord, ServerState
from pytest_burnin.spec.layer import LEVELS, Level


class Whole(NamedTuple):
    """A rack or the cluster, as it is delivered."""

    level: Level
    name: str
    hosts: list[str]
    report: int | None  # in which exactly these worked together


class Source(NamedTuple):
    number: int
    run: RunRecord
    report: Report  # as the gates judge it now
    hosts: list[str]  # the delivered servers that came through it
    latest_for: list[str]  # those of them that have not passed its whole level again


def wholes_of(campaign: Campaign, delivered: list[str]) -> list[Whole]:
    racks = by_rack(campaign.servers[host] for host in delivered)
    groups: list[tuple[Level, str, list[str]]] = [
        ("l11", rack or "the rack", [server.host for server in servers])
        for rack, servers in sorted(racks.items())
    ]
    groups.append(("l12", "the cluster", delivered))
    return [Whole(*group, campaign.whole_report(group[0], group[2])) for group in groups]


def latest_pass(campaign: Campaign, server: ServerState, level: Level) -> int | None:
    """A hold's repeat has longer loads, so it stands for the level only if nothing else does."""
    passes = [
        (campaign.run_of(report).purpose != "hold", report)
        for report, result in server.reports.items()
        if result == "pass" and campaign.reports[report].level == level
    ]
    return max(passes)[1] if passes and server.has_passed(level) else None


def sources_of(ledger: Ledger, delivered: list[str]) -> Iterator[Source]:
    """One at a time, because a fleet's reports do not fit in memory."""
    campaign = ledger.campaign
    hosts: dict[int, list[str]] = defaultdict(list)
    latest_for: dict[int | None, list[str]] = defaultdict(list)
    for server in map(campaign.servers.__getitem__, delivered):
        for report, result in server.reports.items():
            if result in ("pass", "clean"):
                hosts[report].append(server.host)
        for level in LEVELS:
            latest_for[latest_pass(campaign, server, level)].append(server.host)
    for number in sorted(hosts):
        run = campaign.run_of(number)
        yield Source(number, run, as_judged_now(ledger, number), hosts[number], latest_for[number])
