"""Finds the servers and tickets that a person names."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import Ticket
from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.host_lists import expand, fold


def hosts_named(campaign: Campaign, host_lists: Sequence[str]) -> list[str]:
    known = {host.lower(): host for host in campaign.servers}
    hosts: dict[str, None] = {}
    for written in host_lists:
        try:
            names = expand(written)
        except ValueError as error:
            raise SpecError(repr(written), str(error)) from None
        if strangers := [name for name in names if name.lower() not in known]:
            fix = likely_meant(strangers[0], known, "`burnin status --json` lists its servers")
            raise SpecError(fold(strangers), f"the campaign has no such server; {fix}")
        hosts |= dict.fromkeys(known[name.lower()] for name in names)
    return list(hosts)


def is_a_number(word: str) -> bool:
    return word.isascii() and word.removeprefix("#").isdecimal() and len(word) < 19


def ticket_numbered(campaign: Campaign, word: str) -> Ticket:
    if ticket := campaign.tickets.get(int(word.removeprefix("#"))):
        return ticket
    raise SpecError(f"ticket {word}", "there is none; `burnin repair list` shows the open ones")


def open_tickets_named(campaign: Campaign, words: Sequence[str]) -> list[Ticket]:
    """Each word is a ticket's number, or a host list for all the open tickets of its servers."""
    tickets: dict[int, Ticket] = {}
    for word in words:
        if is_a_number(word):
            ticket = ticket_numbered(campaign, word)
            if closing := ticket.closing:
                problem = f"it is closed already ({closing.how}, by {closing.decision.by})"
                raise SpecError(f"ticket {ticket.id}", problem)
            found = [ticket]
        else:
            hosts = set(hosts_named(campaign, [word]))
            if not (found := [t for t in campaign.open_tickets if t.host in hosts]):
                parked_by = sorted({id for h in hosts for id in campaign.servers[h].parked_by})
                hint = f"; ticket {parked_by[0]} parks it, so name that" if parked_by else ""
                raise SpecError(word, f"it has no open ticket of its own{hint}")
        tickets |= {ticket.id: ticket for ticket in found}
    return list(tickets.values())
