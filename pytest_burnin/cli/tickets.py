"""`burnin repair list`, `show` and `bundle`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.cli.campaign import DEFAULT_LEDGER, AsJson, LedgerPath, opened, say

Named = Annotated[str, typer.Argument(metavar="TICKET|HOST")]


def list_tickets(ledger: LedgerPath = DEFAULT_LEDGER, as_json: AsJson = False) -> None:
    """List the open tickets."""
    with opened(ledger) as book:
        say(f"{ticket.id} {ticket.part}" for ticket in book.campaign.open_tickets)


def show_ticket(name: Named, ledger: LedgerPath = DEFAULT_LEDGER, as_json: AsJson = False) -> None:
    """Show a ticket."""


def bundle_ticket(
    name: Named, ledger: LedgerPath = DEFAULT_LEDGER, out: Path | None = None
) -> None:
    """Write a ticket's archive."""
