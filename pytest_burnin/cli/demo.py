"""`burnin demo`."""

from __future__ import annotations

import os
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.campaign.paging.settings import DASHBOARD
from pytest_burnin.cli.campaign import LEDGER_VARIABLE, opened, say
from pytest_burnin.cli.refusal import BAD_INPUT, refusing_bad_input, require_empty
from pytest_burnin.cli.run import STOPPED, run
from pytest_burnin.demo import delivery
from pytest_burnin.demo.delivery import INVENTORY, LEAST_SERVERS, LEDGER, MOST_SERVERS, REPORT
from pytest_burnin.demo.directions import Directions, introduction
from pytest_burnin.launch.launcher import PAGING_SECRETS
from pytest_burnin.spec.errors import SpecError

_SEEDS = 10**6  # few enough to type again


def demo(
    servers: Annotated[
        int, typer.Option(metavar="N", help=f"From {LEAST_SERVERS} to {MOST_SERVERS}.")
    ] = delivery.SERVERS_FOR_A_HOLD_BY_ODDS,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Places the faults. Default: a random one.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder. Default: burnin-demo-DATE-TIME"),
    ] = None,
) -> None:
    """Take a simulated delivery with planted faults through the real pipeline. It needs no GPU.

    Exits with 0 if it got to its end, 2 if it was interrupted, and 4 for bad input.
    """
    folder = out or Path(f"burnin-demo-{time.strftime('%Y%m%d-%H%M%S')}")
    if str(folder).startswith("-"):  # in the printed commands, it would be taken for an option
        folder = folder.absolute()
    with refusing_bad_input():
        _require_sense(servers, seed)
        require_empty(folder, "--out")
        planned = delivery.plan(servers, secrets.randbelow(_SEEDS) if seed is None else seed)
        delivery.write_folder(planned, folder)
    say(introduction(planned, folder))

    directions = Directions(folder, [name for name in PAGING_SECRETS if os.environ.get(name)])
    for name in (*PAGING_SECRETS, DASHBOARD, LEDGER_VARIABLE):  # these are some real campaign's
        os.environ.pop(name, None)
    try:
        run(folder / INVENTORY, folder / LEDGER, seed=planned.seed, report=folder / REPORT)
    except typer.Exit as ending:
        if ending.exit_code == STOPPED:
            say(directions.to_go_on())
        if ending.exit_code in (STOPPED, BAD_INPUT):
            raise
    with opened(folder / LEDGER) as ledger:
        say(directions.from_here(ledger))


def _require_sense(servers: int, seed: int | None) -> None:
    if servers < LEAST_SERVERS:
        problem = f"the faults and their sound partners need at least {LEAST_SERVERS} servers"
        raise SpecError("--servers", problem)
    if servers > MOST_SERVERS:
        raise SpecError("--servers", f"one machine simulates at most {MOST_SERVERS:,} servers")
    if seed is not None and seed < 0:
        raise SpecError("--seed", "it cannot be negative")
