"""What the commands that use a ledger share."""

from __future__ import annotations

import contextlib
import getpass
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.cli.refusal import refusing_bad_input
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.reports.text import printable
from pytest_burnin.spec.errors import SpecError

DEFAULT_LEDGER = Path("ledger.db")

LedgerPath = Annotated[
    Path, typer.Option("--ledger", metavar="FILE", envvar="BURNIN_LEDGER", help="The campaign.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides this.")]
Reason = Annotated[
    str | None, typer.Option("--reason", "--cause", metavar="TEXT", help="Why. It is kept.")
]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Ledger]:
    """Bad input within it ends the command."""
    with refusing_bad_input(), contextlib.closing(Ledger(path)) as ledger:
        yield ledger


def signed(by: str | None, reason: str | None) -> dict[str, str]:
    """Refuses a decision that nobody answers for."""
    given = {"by": (by or "").strip(), "reason": (reason or "").strip()}
    if missing := [f"--{key}" for key, value in given.items() if not value]:
        problem = "this goes into the hand-over report, so give --by NAME and --reason TEXT"
        raise SpecError(" and ".join(missing), problem)
    return {key: printable(value) for key, value in given.items()}


def name_or_login(by: str | None) -> str:
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        return printable((by or "").strip() or getpass.getuser())
    raise SpecError("--by", "give your name")


def say(lines: Iterable[str]) -> None:
    typer.echo(printable("\n".join(lines)))


def say_json(data: object) -> None:
    typer.echo(json.dumps(data))
