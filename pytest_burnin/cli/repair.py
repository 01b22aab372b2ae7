"""`burnin repair`: closes and voids tickets, and retires servers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from pytest_burnin.campaign import decisions
from pytest_burnin.campaign.status import RUNNER_LOCK
from pytest_burnin.cli.campaign import (
    DEFAULT_LEDGER,
    AsJson,
    By,
    LedgerPath,
    Reason,
    answer,
    name_or_login,
    opened,
    signed,
    update_ticket_page,
)
from pytest_burnin.cli.tickets import bundle_ticket, list_tickets, show_ticket
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.state import Ticket
from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.reports.messages import printable

app = typer.Typer(no_args_is_help=True, help="The repair queue: one ticket for each faulty part.")
app.command("list")(list_tickets)
app.command("show")(show_ticket)
app.command("bundle")(bundle_ticket)

_TICKETS = typer.Argument(metavar="TICKET|HOSTS...", help="A host stands for all its open tickets.")
Hosts = Annotated[list[str], typer.Argument(metavar="HOSTS...", help="As gpu[001-004].")]
_MOST_NUMBERS = 20


@app.command()
def done(
    which: Annotated[list[str], _TICKETS],
    action: Annotated[
        str, typer.Option(metavar="|".join(decisions.ACTIONS), help="What was done.")
    ] = "other",
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Default: your login.")] = None,
    note: Annotated[str, typer.Option("--note", "--reason", metavar="TEXT")] = "",
    server_opened: Annotated[
        bool,
        typer.Option(
            "--server-opened",
            help="For a cable, or with no ticket: the server starts again at L10.",
        ),
    ] = False,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Close tickets. A server starts again at L10; a cable, switch or feed is checked again."""
    with opened(path) as ledger:
        tickets, hosts = decisions.mark_done(
            ledger, which, action.lower(), name_or_login(by), printable(note), server_opened
        )
        _conclude(ledger, as_json, "Closed", tickets, hosts)


@app.command()
def void(
    which: Annotated[list[str] | None, _TICKETS] = None,
    run: Annotated[int | None, typer.Option(metavar="N", help="The failures of this run.")] = None,
    signature: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="These failures, as thermal.")
    ] = None,
    by: By = None,
    reason: Reason = None,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Say that the hall was at fault, not the part. Its servers take that level again."""
    with opened(path) as ledger:
        tickets, left = decisions.void(
            ledger, which or [], run, signature or [], **signed(by, reason)
        )
        kept = [f"Still open, for failures that were not named: {_numbers(left)}"] if left else []
        _conclude(ledger, as_json, "Voided", tickets, [], kept)


@app.command()
def retire(
    hosts: Hosts,
    by: By = None,
    reason: Reason = None,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Take servers out of the delivery. `burnin repair done HOST` brings one back, at L10."""
    with opened(path) as ledger:
        before = ledger.campaign.open_tickets
        gone = decisions.retire(ledger, hosts, **signed(by, reason))
        _conclude(ledger, as_json, "Closed", [t for t in before if t.closing], gone)


@app.command()
def rebooted(
    hosts: Hosts,
    by: By = None,
    reason: Reason = None,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Explain a reboot between runs, which a run would otherwise hold against the server."""
    with opened(path) as ledger:
        excused = decisions.expect_reboots(ledger, hosts, **signed(by, reason))
        said = f"The next run will not hold a reboot against {listed(excused)}."
        answer(as_json, {"servers": excused}, [said])


def _numbers(tickets: Sequence[Ticket]) -> str:
    shown = ", ".join(str(ticket.id) for ticket in tickets[:_MOST_NUMBERS])
    more = len(tickets) - _MOST_NUMBERS
    noun = "tickets" if len(tickets) > 1 else "ticket"
    return f"{noun} {shown} and {more:,} more" if more > 0 else f"{noun} {shown}"


def _conclude(
    ledger: Ledger,
    as_json: bool,
    verb: str,
    tickets: Sequence[Ticket],
    hosts: Sequence[str],
    remarks: Sequence[str] = (),
) -> None:
    servers = ledger.campaign.servers
    named = [*hosts, *(host for t in tickets for host in (t.host, *t.behind) if host)]
    stages = {host: servers[host].stage for host in named}
    lines = [f"{verb} {_numbers(tickets)}."] if tickets else []
    lines += [*remarks, *_what_comes_next(ledger, list(stages))]
    answer(as_json, {"tickets": [ticket.id for ticket in tickets], "servers": stages}, lines)
    update_ticket_page(ledger)


def _what_comes_next(ledger: Ledger, hosts: Sequence[str]) -> Iterator[str]:
    fates: dict[str, list[str]] = defaultdict(list)
    servers = [ledger.campaign.servers[host] for host in hosts]
    for server in servers:
        if server.retired:
            fate = "Retired"
        elif waits_for := server.tickets or server.parked_by:
            fate = f"Still waiting for ticket {waits_for[0]}"
        elif again := [level for level, _ in server.rechecks if server.has_passed(level)]:
            fate = f"To be checked again at {min(again).upper()}, passes intact"
        else:
            fate = "Ready" if server.stage == "ready" else f"To {server.stage.upper()}"
        fates[fate].append(server.host)
    yield from (f"{fate}: {listed(its)}" for fate, its in fates.items())
    if (
        any(s.is_in_play and not s.parked_by for s in servers)
        and not ledger.lock(RUNNER_LOCK).is_held
    ):
        yield "`burnin run` is not running. Start it to test these servers."
