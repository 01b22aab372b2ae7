"""`burnin gates`."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pytest_burnin.cli.amend import amend
from pytest_burnin.cli.campaign import LEDGER_VARIABLE, opened
from pytest_burnin.cli.refusal import refusing_bad_input
from pytest_burnin.reports.messages import printable
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.layer import LEVELS

_LEGEND = (
    "fail: the part goes to repair. error: a person must look, and nothing is condemned. "
    "Neither is a pass."
)
_SIGNATURES = ("For the supplier", "For the customer")
_WIDTH_IN_A_FILE = 160


class _ShowsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = args and args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if is_named else ["show", *args])


app = typer.Typer(
    cls=_ShowsByDefault,
    help="Print or amend the gates. `burnin gates PROFILE` is short for `gates show PROFILE`.",
)


@app.command("show")
def print_gates(
    profile: Annotated[
        str | None,
        typer.Argument(help="A shipped profile, a file, or a run's folder. Default: detected."),
    ] = None,
    campaign: Annotated[
        Path | None, typer.Option("--ledger", metavar="FILE", help="Those of this campaign.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the resolved profile.")] = False,
) -> None:
    """Print the gates that a run would judge, with their limits and sources."""
    # Imported late, so that the other commands do not wait for pytest.
    from pytest_burnin.plugin.planning.campaign_claim import frozen_profile_file
    from pytest_burnin.plugin.planning.profile_resolver import Resolved
    from pytest_burnin.reports.gate_table import HEADINGS, gate_rows, terms

    if not profile and not campaign and (named := os.environ.get(LEDGER_VARIABLE)):
        campaign = Path(named)
    if campaign:
        with opened(campaign) as ledger:
            if profile:
                raise SpecError("--ledger", "name a campaign or a profile, not both")
            profile = str(frozen_profile_file(ledger))
    if profile and (frozen := Path(profile, "profile.yaml")).is_file():
        profile = str(frozen)
    with refusing_bad_input():
        resolved = Resolved(profile, LEVELS)
    found = resolved.profile
    if as_json:
        typer.echo(json.dumps({**found.as_data(), "hash": found.hash}, indent=2))
        return
    title = f"Acceptance gates: profile {found.name}{'' if profile else ' (detected)'}"
    preamble = [f"SHA-256: {found.hash}", *terms(found), _LEGEND]
    rows = gate_rows(found, resolved.descriptions)
    if markdown:
        _print_markdown(title, preamble, [(*HEADINGS, "What it checks"), *rows])
    else:
        _print_text(title, preamble, [HEADINGS, *rows])
    for party in _SIGNATURES:
        typer.echo(f"\n{party}: {'_' * 32}  Date: {'_' * 12}")


app.command()(amend)


def _print_text(title: str, preamble: list[str], rows: list[tuple[str, ...]]) -> None:
    from rich import box  # only this command needs it, and it is slow to import
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in rows[0]:
        table.add_column(heading, overflow="fold", max_width=56 if heading == "Gate" else None)
    described = ""
    for gates, *rest, description in rows[1:]:
        first = Text(printable(gates.replace(",", ", ")), style="bold")
        if description != described:
            described = description
            first.append(printable(f"\n{description}").rstrip(), style="not bold dim")
        table.add_row(first, *(Text(printable(cell)) for cell in rest))
    typer.echo(printable("\n".join([title, *preamble, ""])))
    Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE).print(table)


def _print_markdown(title: str, preamble: list[str], rows: list[tuple[str, ...]]) -> None:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(printable(text).split()))

    lines = [f"# {plain(title)}", "", *(f"- {plain(line)}" for line in preamble), ""]
    for row in [rows[0], ("---",) * len(rows[0]), *rows[1:]]:
        lines.append(f"| {' | '.join(map(plain, row))} |")
    typer.echo("\n".join(lines))
