"""Bad input ends a command with a sentence and pytest's exit code for it."""

from __future__ import annotations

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
