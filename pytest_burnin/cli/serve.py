"""`burnin serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.cli.campaign import DEFAULT_LEDGER, LedgerPath, opened, say
from pytest_burnin.cli.refusal import refusing_bad_input, require_empty
from pytest_burnin.reports.campaign_text import stamp_of
from pytest_burnin.spec.errors import SpecError


def serve(
    ledger: LedgerPath = DEFAULT_LEDGER,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. There is no login.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="NUMBER", help="0 picks a free one.")] = 8080,
    folder: Annotated[
        Path | None,
        typer.Option("--export", metavar="DIR", help="Write static files to a new folder instead."),
    ] = None,
) -> None:
    """Show the campaign in a browser, and its metrics to Prometheus. It changes nothing."""
    # Imported late, so that `burnin --help` does not wait for the web server.
    from pytest_burnin.dashboard.export import export
    from pytest_burnin.dashboard.server import serve_until_stopped

    with opened(ledger, only_reads=True) as book:
        if folder is not None:
            require_empty(folder, "--export")
            return say([f"The dashboard is in {export(book, folder)}", *stamp_of(book.campaign)])
    with refusing_bad_input():
        if not 0 <= port < 2**16:
            raise SpecError("--port", "give a number from 0 to 65535")
        return serve_until_stopped(book.path, host, port, lambda line: say([line]))
