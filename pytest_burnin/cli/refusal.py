"""Bad input ends a command with a sentence and pytest's exit code for it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from pytest_burnin.reports.text import printable
from pytest_burnin.results.faults import Fault
from pytest_burnin.results.journal import read_journal, reading
from pytest_burnin.results.run import Run
from pytest_burnin.spec.errors import SpecError

BAD_INPUT = 4


def read_run(folder: Path) -> Run:
    with reading(folder, SpecError):
        return read_journal(folder)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except (SpecError, Fault) as error:
        typer.echo(printable(str(error)), err=True)
        raise typer.Exit(BAD_INPUT) from None


def require_empty(folder: Path, option: str) -> None:
    """Before the work, so that the work is not in vain."""
    whole = folder.absolute()
    nearest = next(each for each in (whole, *whole.parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.R_OK):
        raise SpecError(option, f"{nearest} is not a folder that this account may write to")
    if nearest == whole and any(folder.iterdir()):
        raise SpecError(option, f"{folder} is not empty, and is never overwritten; name a new one")
