"""The first screen's figures. They come from the events alone, and read no measurement."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pytest_burnin.diagnosis.hardware.cohorts import family_of
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.holds import standing_failures
from pytest_burnin.ledger.state import Ticket
from pytest_burnin.spec.layer import LEVELS, Level


class Yield(NamedTuple):
    level: Level
    judged: int
    good: int
    under_test: int = 0  # a failure is known hours before a pass, so the yield is too low

    @property
    def percent(self) -> float:
        """Rounded down, so that one failure in thousands does not read as 100%."""
        return 1000 * self.good // self.judged / 10 if self.judged else 0


class Signature(NamedTuple):
    names: list[str]  # several, if exactly the same tickets have each
    tickets: list[Ticket]  # the open ones first
    still_open: int


def yields(campaign: Campaign) -> list[Yield]:
    """A repair does not restore it. A void does, and a shared part counts against no server."""
    failed: dict[Level, set[str]] = defaultdict(set)
    for host, failure in standing_failures(campaign):
        failed[failure.level].add(host)
    found = []
    for level in LEVELS:
        bad = failed[level]
        good = sum(level in s.judged_at and h not in bad for h, s in campaign.servers.items())
        held = (host for run in campaign.open_runs if run.level == level for host in run.held)
        new = sum(h not in bad and level not in campaign.servers[h].judged_at for h in held)
        found.append(Yield(level, good + len(bad), good, new))
    return found


def signatures(campaign: Campaign) -> list[Signature]:
    """The commonest first. One fault trips many gates, and must not crowd out the others."""
    by_family: dict[str, dict[int, None]] = defaultdict(dict)
    for ticket in sorted(campaign.tickets.values(), key=lambda ticket: bool(ticket.closing)):
        for signature in ticket.signatures if ticket.stands else ():
            by_family[family_of(signature)][ticket.id] = None
    alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for family, numbers in by_family.items():
        alike[tuple(numbers)].append(family)
    found = []
    for its, names in alike.items():
        tickets = [campaign.tickets[number] for number in its]
        found.append(Signature(names, tickets, sum(not ticket.closing for ticket in tickets)))
    return sorted(found, key=lambda each: (-len(each.tickets), -each.still_open))
