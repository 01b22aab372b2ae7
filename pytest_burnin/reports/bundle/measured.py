"""What a ticket's runs measured of its part, beside the limits and the other parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_burnin.diagnosis.measurements.limits import describe_limit
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.rejudging import rejudged
from pytest_burnin.ledger.report import Report, load
from pytest_burnin.ledger.state import Ticket
from pytest_burnin.results.journal import read_journal
from pytest_burnin.results.records import Result
from pytest_burnin.spec.profile import Profile


class Row(NamedTuple):
    run: int
    part: str
    name: str
    value: float
    unit: str
    limit: str
    held: bool
    others: int  # parts that the same check measured
    lowest_other: float | None
    highest_other: float | None


class Measured(NamedTuple):
    run: int
    profile: Profile  # by which the results are judged
    results: list[Result]


def measured_in(ledger: Ledger, ticket: Ticket, run: int, target: str) -> Measured | None:
    """From the ledger or, while the run is not settled there, from its journal.

    An open ticket is judged by the gates as they stand, since an amendment may have opened it.
    """
    campaign, record = ledger.campaign, ledger.campaign.runs[run]
    stored = [id for id, r in campaign.reports.items() if (r.run, r.target) == (run, target)]
    if stored:
        report = load(ledger, stored[-1])
    else:
        try:
            report = Report.of(read_journal(ledger.folder_of(run)), target)
        except (OSError, ValueError, KeyError):
            return None
    then = campaign.profile_of(record.gates)
    was_lifted = ticket.closing and ticket.closing.how == "amended"
    now = then if was_lifted else campaign.profile
    if ticket.closing and not was_lifted:
        before = [a for a in campaign.amendments if a.decision.time < ticket.closing.decision.time]
        now = campaign.profile_of(before[-1].gates) if before else then
    return Measured(run, now, rejudged(report, record.level, campaign.length, then, now).results)


def rows_of(ticket: Ticket, measured: Measured) -> Iterator[Row]:
    failures = [failure for failure in ticket.failures if failure.run == measured.run]
    parts, tests = {f.part for f in failures}, {f.test for f in failures}
    # A shared part has no figures of its own: those that missed behind it stand for it.
    is_one_part = ticket.host and ticket.part.name
    for result in measured.results:
        if not (gate := measured.profile.gates.get(result.test.gate or "")):
            continue
        own, others = [], defaultdict(list)
        for each in result.measurements:
            is_within = not ticket.host or each.part.host == ticket.host
            stands_for_it = not is_one_part and result.test.id in tests and each.held is False
            if each.held is None:
                continue
            if each.part in parts or (stands_for_it and is_within):
                own.append(each)
            else:
                others[each.name].append(each.value)
        for each in own:
            rest = others[each.name]
            yield Row(
                measured.run,
                *(each.part.label, each.name, each.value, each.unit),
                describe_limit(gate.limit),
                bool(each.held),
                len(rest),
                min(rest, default=None),
                max(rest, default=None),
            )
