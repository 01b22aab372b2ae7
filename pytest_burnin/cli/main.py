"""The `burnin` command's entry point."""

from __future__ import annotations

import typer

from pytest_burnin.cli import gates, hold, repair
from pytest_burnin.cli.demo import demo
from pytest_burnin.cli.doctor import doctor
from pytest_burnin.cli.handover import handover
from pytest_burnin.cli.init import write_profile
from pytest_burnin.cli.inspect import inspect_files
from pytest_burnin.cli.page import page
from pytest_burnin.cli.refusal import RefusingBadUsage
from pytest_burnin.cli.report import report
from pytest_burnin.cli.run import run
from pytest_burnin.cli.serve import serve
from pytest_burnin.cli.status import status

app = typer.Typer(
    cls=RefusingBadUsage,
    no_args_is_help=True,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("doctor")(doctor)
app.command("init")(write_profile)
app.command("run")(run)
app.command("status")(status)
app.command("handover")(handover)
app.command("serve")(serve)
app.command("page")(page)
app.command("demo")(demo)
app.command("report")(report)
app.command("inspect")(inspect_files)
app.add_typer(repair.app, name="repair")
app.add_typer(hold.app, name="hold")
app.add_typer(gates.app, name="gates")


@app.callback()
def burnin() -> None:
    """Accept a GPU cluster. One level by itself is `pytest suites/l10`, l11 or l12."""
