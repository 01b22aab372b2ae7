"""`burnin status`."""

from __future__ import annotations

from pytest_burnin.campaign.status import as_data, as_lines
from pytest_burnin.cli.campaign import DEFAULT_LEDGER, AsJson, LedgerPath, opened, say, say_json


def status(path: LedgerPath = DEFAULT_LEDGER, as_json: AsJson = False) -> None:
    """Say which stage each server is in, and what is in the way of hand-over."""
    with opened(path) as ledger:
        if as_json:
            say_json(as_data(ledger))
        else:
            say(as_lines(ledger))
