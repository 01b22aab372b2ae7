"""The `burnin` command's entry point."""

from __future__ import annotations

import typer

from pytest_burnin.cli.inspect import inspect_files

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("inspect")(inspect_files)


@app.callback()
def burnin() -> None:
    """Tools around a burn-in. The burn-in itself is `pytest suites/l10`."""
