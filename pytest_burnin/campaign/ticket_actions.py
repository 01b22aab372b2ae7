"""What a person may decide about tickets and servers. Nothing here moves a server forward."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.campaign.lookup import hosts_named, is_a_number, open_tickets_named
from pytest_burnin.diagnosis.hardware.cohorts import family_of
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import Failure, Ticket
from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.host_lists import fold

ACTIONS = ("reseat", "reflash", "replace", "return", "other")


def mark_done(
    ledger: Ledger, words: Sequence[str], action: str, by: str, reason: str, server_opened: bool
) -> tuple[list[Ticket], list[str]]:
    """Returns the tickets that it closed, and the servers that start again at L10."""
    if action not in ACTIONS:
        raise SpecError("--action", f"say what was done; {likely_meant(action, ACTIONS)}")
    with ledger.writing() as campaign:
        back = {
            word: hosts
            for word in words
            if (hosts := _without_a_ticket(campaign, word, server_opened))
        }
        tickets = open_tickets_named(campaign, [word for word in words if word not in back])
        opened = [t.host for t in tickets if t.host and (t.kind == "server" or server_opened)]
        if server_opened and (shared := [t for t in tickets if not t.host]):
            raise SpecError("--server-opened", f"ticket {shared[0].id} is of no one server")
        if server_opened:  # a host list may mix servers that have a ticket with sound ones
            named = hosts_named(campaign, [word for word in words if not is_a_number(word)])
            opened += [host for host in named if not campaign.servers[host].retired]
        opened = list(dict.fromkeys([*opened, *(host for each in back.values() for host in each)]))
        numbers = [ticket.id for ticket in tickets]
        ledger.add("repaired", tickets=numbers, action=action, opened=opened, by=by, reason=reason)
        return tickets, opened


def _without_a_ticket(campaign: Campaign, word: str, server_opened: bool) -> list[str]:
    """Retired servers that are back, or sound ones that somebody has worked on."""
    hosts = [] if is_a_number(word) else hosts_named(campaign, [word])
    ticketed = {ticket.host for ticket in campaign.open_tickets}
    in_service = [host for host in hosts if not campaign.servers[host].retired]
    if not in_service:
        return hosts
    return in_service if server_opened and ticketed.isdisjoint(hosts) else []


def void(
    ledger: Ledger,
    words: Sequence[str],
    run: int | None,
    signatures: Sequence[str],
    by: str,
    reason: str,
) -> tuple[list[Ticket], list[Ticket]]:
    """Returns those that it voided, and those that stay for a failure that was not named."""

    def is_named(failure: Failure) -> bool:
        names = {failure.signature, family_of(failure.signature)}
        return run in (None, failure.run) and (not signatures or not names.isdisjoint(signatures))

    if not words and run is None and not signatures:
        raise SpecError("repair void", "name tickets or servers, or give --run or --signature")
    with ledger.writing() as campaign:
        among = open_tickets_named(campaign, words) if words else campaign.open_tickets
        touched = [ticket for ticket in among if any(map(is_named, ticket.failures))]
        tickets = [ticket for ticket in touched if all(map(is_named, ticket.failures))]
        if not tickets:
            problem = "no open ticket fits; `burnin repair list` shows them"
            if touched:
                its = ", ".join(
                    sorted({f.signature for f in touched[0].failures if not is_named(f)})
                )
                problem = (
                    f"ticket {touched[0].id} also has {its}, and is voided whole or not at all"
                )
                problem += "; if the hall caused those too, name the ticket alone"
            raise SpecError("repair void", problem)
        ledger.add("voided", tickets=[ticket.id for ticket in tickets], by=by, reason=reason)
        return tickets, [ticket for ticket in touched if not ticket.closing]


def retire(ledger: Ledger, host_lists: Sequence[str], by: str, reason: str) -> list[str]:
    with ledger.writing() as campaign:
        hosts = hosts_named(campaign, host_lists)
        if gone := [host for host in hosts if campaign.servers[host].retired]:
            raise SpecError(fold(gone), "it is retired already")
        ledger.add("retired", hosts=hosts, by=by, reason=reason)
        return hosts


def expect_reboots(ledger: Ledger, host_lists: Sequence[str], by: str, reason: str) -> list[str]:
    with ledger.writing() as campaign:
        hosts = hosts_named(campaign, host_lists)
        ledger.add("rebooted", hosts=hosts, by=by, reason=reason)
        return hosts


def go_on(ledger: Ledger, level: str, by: str, reason: str) -> None:
    with ledger.writing() as campaign:
        if level not in campaign.pauses:
            paused = f"; {' and '.join(campaign.pauses)} is" if campaign.pauses else ""
            raise SpecError("--continue", f"{level} is not paused{paused}")
        ledger.add("continued", level=level, by=by, reason=reason)


def retry(ledger: Ledger) -> list[str]:
    """Gives fresh retries to the servers whose errors have outlasted theirs."""
    with ledger.writing() as campaign:
        if hosts := [host for host, each in campaign.servers.items() if campaign.is_stuck(each)]:
            ledger.add("retried", hosts=hosts)
        return hosts
