"""What a person may decide about tickets, servers and holds. None of it moves a server forward."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.diagnosis.hardware.cohorts import family_of
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.holds import cohort_of, failed_in
from pytest_burnin.ledger.state import Failure, Hold, Ticket
from pytest_burnin.reports.campaign_text import first_few
from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.host_lists import expand, fold
from pytest_burnin.spec.layer import Level
from pytest_burnin.spec.sheet import attribute_name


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


ACTIONS = ("reseat", "reflash", "replace", "return", "other")


def mark_done(
    ledger: Ledger, words: Sequence[str], action: str, by: str, reason: str, server_opened: bool
) -> tuple[list[Ticket], list[str]]:
    """Returns the tickets that it closed, and the servers that start again at L10."""
    if action not in ACTIONS:
        raise SpecError("--action", f"say what was done; {likely_meant(action, ACTIONS)}")
    with ledger.writing() as campaign:
        unticketed = {word: _without_a_ticket(campaign, word, server_opened) for word in words}
        back = {word: hosts for word, hosts in unticketed.items() if hosts}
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
    """Returns the tickets that it voided, and those that stay for a failure that was not named."""

    def is_named(failure: Failure) -> bool:
        names = {failure.signature, family_of(failure.signature)}
        return run in (None, failure.run) and (not signatures or not names.isdisjoint(signatures))

    if not words and run is None and not signatures:
        raise SpecError("repair void", "name tickets or servers, or give --run or --signature")
    with ledger.writing() as campaign:
        among = open_tickets_named(campaign, words) if words else campaign.open_tickets
        touched = [ticket for ticket in among if any(map(is_named, ticket.failures))]
        tickets = [ticket for ticket in touched if all(map(is_named, ticket.failures))]
        if not touched:
            raise SpecError("repair void", "no open ticket fits; `burnin repair list` shows them")
        if not tickets:
            others = ", ".join(
                sorted({f.signature for f in touched[0].failures if not is_named(f)})
            )
            problem = f"ticket {touched[0].id} also has {others}, and is voided whole or not at all"
            fix = "if the hall caused those too, name the ticket alone"
            raise SpecError("repair void", f"{problem}; {fix}")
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
    """Gives fresh retries to the servers that have none left."""
    with ledger.writing() as campaign:
        if hosts := [host for host, each in campaign.servers.items() if campaign.is_stuck(each)]:
            ledger.add("retried", hosts=hosts)
        return hosts


_MOST_OFFERED = 12


def place(ledger: Ledger, written: str, repeat: Level | None, by: str, reason: str) -> Hold:
    """Places a hold. Its servers take the level `repeat` again, with longer loads."""
    with ledger.writing() as campaign:
        label = _label(campaign, written)
        if known := [hold for hold in campaign.open_holds if label in hold.labels]:
            raise SpecError(written, f"hold {known[0].id} is on it already")
        number, size = len(campaign.holds) + 1, len(cohort_of(campaign, label))
        ledger.add(
            "held",
            hold=number,
            labels=[label],
            signature="",
            explanation=f"{by} placed it on {' '.join(label)} (servers: {size:,}): {reason}",
            level=repeat,
            checks=[],
            by=by,
        )
        return campaign.holds[number]


def release(ledger: Ledger, written: str, by: str, reason: str) -> Hold:
    with ledger.writing() as campaign:
        if is_a_number(written):
            found = [h for h in campaign.open_holds if h.id == int(written.removeprefix("#"))]
        else:
            name, _, value = written.partition("=")
            label = (attribute_name(name), value.strip())
            found = [hold for hold in campaign.open_holds if label in hold.labels]
        if not found:
            raise SpecError(f"hold {written}", "no such hold is open; see `burnin hold list`")
        hold = found[0]
        failed = sorted({*hold.failed, *failed_in(campaign, hold.labels[0])})
        ledger.add("released", hold=hold.id, failed=failed, by=by, reason=reason)
        return hold


def _label(campaign: Campaign, written: str) -> tuple[str, str]:
    name, equals, value = written.partition("=")
    name, value = attribute_name(name), value.strip()
    if not equals or not value:
        raise SpecError(repr(written), "write an attribute and its value, like pallet=P-17")
    labels = [server.labels for server in campaign.servers.values()]
    if not (values := {each[name] for each in labels if name in each}):
        fix = likely_meant(name, {key for each in labels for key in each} or ["pallet"])
        raise SpecError(written, f"no server has the attribute {name!r}; {fix}")
    if value not in values:
        some = first_few(sorted(values), _MOST_OFFERED)
        raise SpecError(written, f"no server has that {name}; there are {some}")
    return name, value
