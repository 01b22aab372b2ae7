"""`python -m pytest_burnin.cli` is the `burnin` command, where that is not on the PATH."""

from pytest_burnin.cli.main import app

app(prog_name="burnin")
