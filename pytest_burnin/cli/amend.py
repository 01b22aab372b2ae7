"""`burnin gates amend`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from pytest_burnin.cli.campaign import (
    DEFAULT_LEDGER,
    AsJson,
    By,
    LedgerPath,
    Reason,
    answer,
    opened,
    signed,
    update_ticket_page,
)
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.state import Amendment
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.host_lists import fold


def amend(
    profile: Annotated[
        str | None,
        typer.Argument(help="The new gates. Default: the inventory's profile, as it is."),
    ] = None,
    by: By = None,
    reason: Reason = None,
    accept_length: Annotated[
        bool,
        typer.Option(
            "--accept-length",
            help="Allow hand-over at less than full length. By itself, it amends no gate.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Change a campaign's gates, and judge its stored measurements again."""
    # Imported late, so that the other commands do not wait for pytest.
    from pytest_burnin.campaign import amending
    from pytest_burnin.campaign.fleet_recheck import recheck_fleet

    with opened(path) as ledger:
        who = {"by": "", "reason": ""} if dry_run else signed(by, reason)
        # Accepting the length must not slip in an edit that nobody meant to sign.
        name = profile or (None if accept_length else _named_by_the_inventory(ledger))
        new = amending.as_an_amendment(ledger, name) if name else ledger.campaign.profile
        amendment = amending.amend(ledger, new, accept_length, is_a_trial=dry_run, **who)
        doubts = recheck_fleet(ledger) if amendment.differences and not dry_run else []
        data = {
            "applied": not dry_run,
            "profile_hash": amendment.gates,
            "differences": amendment.differences,
            "accepts_length": amendment.accepts_length,
            "changed": amendment.changed,
            "sent_back": doubts,
        }
        answer(as_json, data, [*_lines(ledger, amendment, dry_run), *doubts])
        update_ticket_page(ledger)


def _named_by_the_inventory(ledger: Ledger) -> str:
    from pytest_burnin.spec.inventory_reader import read_inventory

    known = ledger.campaign.inventory
    if not (name := known and read_inventory(ledger.path.parent / known).profile):
        raise SpecError("gates amend", "name the profile that has the new gates")
    return name


def _lines(ledger: Ledger, amendment: Amendment, is_a_trial: bool) -> Iterator[str]:
    yield "A dry run; nothing has changed. It would amend:" if is_a_trial else "Amended:"
    yield from (f"  {difference}" for difference in amendment.differences)
    if amendment.accepts_length:
        yield f"  the cluster may be handed over at {ledger.campaign.length} length"
    moves = defaultdict(list)
    for host, (before, now) in amendment.changed.items():
        moves[f"{before} -> {now}"].append(host)
    yield from (f"{move}: {fold(hosts)}" for move, hosts in moves.items())
    if not moves:
        yield "No server changes its stage."
    if not is_a_trial:
        yield f"The gates' hash is {amendment.gates[:12]}. The hand-over report will show this."
