"""Bad input ends a command with a sentence and pytest's exit code for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from pytest_burnin.reports.text import printable
from pytest_burnin.results.faults import Fault
from pytest_burnin.results.journal import FILE_NAME, read_journal
from pytest_burnin.results.run import Run
from pytest_burnin.spec.errors import SpecError

BAD_INPUT = 4


def read_run(folder: Path) -> Run:
    try:
        return read_journal(folder)
    except OSError as error:
        raise SpecError(
            str(folder), f"it is no run's folder: {FILE_NAME}: {error.strerror}"
        ) from None
    except (ValueError, KeyError) as error:
        raise SpecError(str(folder), f"its journal is damaged: {error}") from None


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except (SpecError, Fault) as error:
        typer.echo(printable(str(error)), err=True)
        raise typer.Exit(BAD_INPUT) from None
