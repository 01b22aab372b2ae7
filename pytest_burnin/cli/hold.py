"""`burnin hold`."""

from __future__ import annotations

from typing import Annotated

import typer

from pytest_burnin.campaign import decisions
from pytest_burnin.campaign.status import hold_as_data, hold_lines
from pytest_burnin.cli.campaign import (
    DEFAULT_LEDGER,
    AsJson,
    By,
    LedgerPath,
    Reason,
    answer,
    one_of,
    opened,
    signed,
)
from pytest_burnin.ledger.holds import suspects_of
from pytest_burnin.reports.campaign_text import to_watch
from pytest_burnin.spec.layer import LEVELS

app = typer.Typer(no_args_is_help=True, help="Holds on a pallet, a lot or any other cohort.")


@app.command("list")
def list_holds(
    path: LedgerPath = DEFAULT_LEDGER,
    released_too: Annotated[bool, typer.Option("--all", help="Released holds too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the open holds, and the patterns that are too weak for one."""
    with opened(path) as ledger:
        campaign = ledger.campaign
        holds = list(campaign.holds.values()) if released_too else campaign.open_holds
        weak = to_watch(campaign)
        lines = [line for hold in holds for line in hold_lines(campaign, hold)]
        answer(
            as_json,
            {"holds": [hold_as_data(campaign, hold) for hold in holds], "to_watch": weak},
            [*(lines or ["No hold is open."]), *(f"One to watch: {each}" for each in weak)],
        )


@app.command()
def place(
    cohort: Annotated[str, typer.Argument(metavar="ATTRIBUTE=VALUE", help="As pallet=P-17.")],
    by: By = None,
    reason: Reason = None,
    repeat: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="Its servers take this again, for longer.")
    ] = None,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Keep the cluster from hand-over until somebody answers for these servers."""
    with opened(path) as ledger:
        level = one_of(LEVELS, repeat, "--repeat") if repeat else None
        hold = decisions.place(ledger, cohort, level, **signed(by, reason))
        answer(as_json, hold_as_data(ledger.campaign, hold), hold_lines(ledger.campaign, hold))


@app.command()
def release(
    which: Annotated[str, typer.Argument(metavar="HOLD", help="Its number, or as pallet=P-17.")],
    by: By = None,
    reason: Reason = None,
    path: LedgerPath = DEFAULT_LEDGER,
    as_json: AsJson = False,
) -> None:
    """Record the cause, and release a hold."""
    with opened(path) as ledger:
        campaign = ledger.campaign
        owing = {hold.id: len(suspects_of(campaign, hold)) for hold in campaign.open_holds}
        hold = decisions.release(ledger, which, **signed(by, reason))
        lines = [f"Hold {hold.id}, on {hold.attribute} {hold.value}, is released."]
        if owing.get(hold.id):
            lines.append(f"Its suspects that had not repeated the checks: {owing[hold.id]:,}")
        answer(as_json, hold_as_data(campaign, hold), lines)
