"""The `burnin` command's entry point."""

from __future__ import annotations

import typer

from pytest_burnin.cli.doctor import doctor
from pytest_burnin.cli.gates import print_gates
from pytest_burnin.cli.init import write_profile
from pytest_burnin.cli.inspect import inspect_files
from pytest_burnin.cli.report import report

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("doctor")(doctor)
app.command("report")(report)
app.command("init")(write_profile)
app.command("gates")(print_gates)
app.command("inspect")(inspect_files)


@app.callback()
def burnin() -> None:
    """Tools around a burn-in. The burn-in itself is `pytest suites/l10`, l11 and l12."""
