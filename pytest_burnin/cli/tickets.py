"""`burnin repair list`, `show` and `bundle`."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.campaign.decisions import hosts_named, is_a_number, ticket_numbered
from pytest_burnin.cli.campaign import DEFAULT_LEDGER, AsJson, LedgerPath, opened, say, say_json
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import Ticket
from pytest_burnin.reports.campaign_text import stamp_of
from pytest_burnin.reports.messages import REPRO_SCRIPT, SIMULATED, printable
from pytest_burnin.reports.ticket_evidence import bug_report_of
from pytest_burnin.reports.work_order import WorkOrder, WorkOrders, families_of
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.numbers import counted
from pytest_burnin.spec.errors import SpecError

Named = Annotated[
    str, typer.Argument(metavar="TICKET|HOST", help="A ticket's number, or a server's name.")
]
_HEADINGS = ("Ticket", "Rack", "Position", "Part", "Signature", "Action", "FRU", "")


def list_tickets(
    ledger: LedgerPath = DEFAULT_LEDGER,
    closed_too: Annotated[bool, typer.Option("--all", help="The closed ones too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the open tickets, by rack and position."""
    with opened(ledger) as book:
        campaign, orders = book.campaign, WorkOrders(book)
        still_open = campaign.open_tickets
        listed = orders.in_order(list(campaign.tickets.values()) if closed_too else still_open)
        if as_json:
            tickets = [orders.as_data(order, in_full=False) for order in listed]
            say_json({"simulated": campaign.simulated, "tickets": tickets})
            return
        total = counted(len(still_open), "open ticket")
        if closed := len(campaign.tickets) - len(still_open):
            total += f", and {closed:,} closed" + ("" if closed_too else " (--all lists them)")
        hint = " `burnin repair show TICKET` says what to do." if still_open else ""
        table = _table([_HEADINGS, *map(_row, listed)]) if listed else ()
        say([*table, f"{total}.{hint}", *stamp_of(campaign)])


def show_ticket(name: Named, ledger: LedgerPath = DEFAULT_LEDGER, as_json: AsJson = False) -> None:
    """Show a ticket: where the part is, what to do, its failures and its history."""
    with opened(ledger) as book:
        orders = WorkOrders(book)
        shown = [orders.of(ticket) for ticket in _tickets_named(book.campaign, name)]
        if as_json:
            tickets = [
                orders.as_data(order)
                | {"runs": {f.run: str(book.folder_of(f.run)) for f in order.ticket.failures}}
                for order in shown
            ]
            say_json({"simulated": book.campaign.simulated, "tickets": tickets})
        else:
            pages = ["\n".join(map(_one_line, _page(book, orders, order))) for order in shown]
            say(["\n\n".join([*pages, *stamp_of(book.campaign)])])


def bundle_ticket(
    name: Named,
    ledger: LedgerPath = DEFAULT_LEDGER,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE|DIR", help="A new zip file, or the folder to put one in."),
    ] = Path(),
) -> None:
    """Write a zip file for the vendor, with the ticket's page, evidence and repro."""
    from pytest_burnin.reports.bundle.archive import bundle_name, write_bundle

    with opened(ledger) as book:
        tickets = _tickets_named(book.campaign, name)
        if out.suffix.lower() != ".zip":
            with contextlib.suppress(OSError):  # writing the bundle then says what is wrong
                out.mkdir(parents=True)
        if len(tickets) > 1 and not out.is_dir():
            numbers = ", ".join(str(ticket.id) for ticket in tickets)
            raise SpecError("--out", f"{name} has tickets {numbers}; name one, or give a folder")
        for ticket in tickets:
            path = out / f"{bundle_name(book, ticket)}.zip" if out.is_dir() else out
            lacks = write_bundle(book, ticket, path)
            lines = [f"Ticket {ticket.id}: {path}", *(f"  Missing: {lack}" for lack in lacks)]
            say(map(_one_line, lines))
        if book.campaign.simulated:
            say([SIMULATED])


def _tickets_named(campaign: Campaign, word: str) -> list[Ticket]:
    """For a server, the open tickets that hold it up or, if there are none, its closed ones."""
    if is_a_number(word):
        return [ticket_numbered(campaign, word)]
    hosts = set(hosts_named(campaign, [word]))
    its = [t for t in campaign.tickets.values() if t.host in hosts or hosts.intersection(t.behind)]
    if not its:
        raise SpecError(word, "it has never had a ticket")
    return [ticket for ticket in its if not ticket.closing] or its


def _row(order: WorkOrder) -> tuple[str, ...]:
    ticket, closing = order.ticket, order.ticket.closing
    signature, *more = families_of(ticket)
    notes = [f"closed: {closing.action or closing.how}"] if closing else []
    notes += [f"parks {len(ticket.behind):,}"] if ticket.behind and not closing else []
    notes += dict.fromkeys(flag.kind.upper() for flag in order.flags)
    return (
        str(ticket.id),
        order.rack or "-",
        order.location.get("position", "-"),
        order.short_part,
        f"{signature} +{len(more)}" if more else signature,
        "-" if closing else order.remedy.action,
        order.unit.name,
        ", ".join(notes),
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _one_line(text: str) -> str:
    """Text from hardware must not pass for a line of ours."""
    return printable(text).replace("\n", " ")


def _page(ledger: Ledger, orders: WorkOrders, order: WorkOrder) -> Iterator[str]:
    ticket = order.ticket
    yield f"Ticket {ticket.id}"
    if not ticket.closing:
        yield f"  {'Action':<10} {order.remedy.action.upper()}. {order.remedy.words}"
    yield from (f"  {name:<10} {value}" for name, value in order.facts)
    if (report := bug_report_of(ledger, ticket)).is_wanted:
        yield f"  Bug report {report.file or 'none'}: {report.words}"
    yield "Failures"
    for failure in ticket.failures:
        evidence = ledger.folder_of(failure.run) / failure.evidence
        yield f"  {failure.signature}: {ticket.words_of(failure)}"
        yield f"    evidence: {evidence}" + ("" if evidence.is_dir() else " (it is gone)")
    first = ticket.failures[0]
    script = ledger.folder_of(first.run) / first.evidence / REPRO_SCRIPT
    yield "Repro"
    yield f"  sh {shlex.quote(str(script))}" if script.is_file() else f"  {first.repro}"
    if not ticket.closing:
        yield "When it is repaired"
        yield f"  {order.command(ledger, 'done')} --action {order.remedy.action}"
    yield "History"
    yield from (f"  {timestamp(time)} {text}" for time, text in orders.history(order))
