"""`burnin init`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.cli import starter
from pytest_burnin.cli.refusal import refusing_bad_input
from pytest_burnin.reports.messages import printable
from pytest_burnin.spec.errors import SpecError


def write_profile(
    file: Annotated[Path, typer.Argument(help="A new file; - for standard output.")] = Path(
        "site.yaml"
    ),
    run: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="The folder of an earlier run that passed."),
    ] = None,
) -> None:
    """Write a starting profile from this server, which must be known to be good, or from a run."""
    to_output = str(file) == "-"
    with refusing_bad_input():
        if file.exists() and not to_output:
            raise SpecError(str(file), "it exists, and is never overwritten; name a new file")
        made = starter.from_run(run, file.parent) if run else starter.from_this_server()
        if to_output:
            typer.echo(made.as_yaml(), nl=False)
        else:
            try:
                with file.open("x", encoding="utf-8") as opened:
                    opened.write(made.as_yaml())
            except OSError as error:
                raise SpecError(str(file), f"cannot be written: {error.strerror}") from None
    for remark in made.remarks:
        typer.echo(printable(remark), err=to_output)
    if not to_output:
        name = shlex.quote(str(file))
        typer.echo(f"Wrote {name}, which extends {made.data['extends']}. Next:")
        typer.echo(f"  burnin gates {name}\n  pytest suites/l10 --burnin-profile {name}")
