"""`burnin doctor`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from pytest_burnin.cli.refusal import refusing_bad_input
from pytest_burnin.diagnosis.server_problems import Problem
from pytest_burnin.launch.launcher import launcher_for, local_host
from pytest_burnin.loads import Load
from pytest_burnin.preflight.doctor import check_up, login_problems
from pytest_burnin.reports.messages import fold_names, printable
from pytest_burnin.results.numbers import counted
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.spec.inventory_reader import (
    inventory_of_hosts,
    inventory_of_this_machine,
    read_inventory,
    with_cabling_read,
)
from pytest_burnin.spec.profile import Profile

_PREFIX = "privileged: sudo -n"


def doctor(
    inventory: Annotated[
        Path | None, typer.Argument(help="YAML, CSV or xlsx. Default: this machine.")
    ] = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these, like gpu[001-004].")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="In place of the inventory's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say, for every server, what would waste a night's run. It loads and changes nothing.

    Exits with 0 if all are ready, 1 if some are not, and 4 for bad input.
    """
    with refusing_bad_input():
        fleet = with_cabling_read(_fleet(inventory, hosts))
        named = profile or fleet.profile
        resolved, site_loads = _resolve(named) if named else (None, [])
        launcher = launcher_for(fleet)
    for remark in fleet.remarks:
        typer.echo(printable(remark), err=True)
    names = [server.host for server in fleet.servers]
    problems, sudoers, before_l12 = check_up(names, launcher, resolved, fleet.network, site_loads)
    before_l12 = None if fleet.simulation else before_l12
    problems |= login_problems(fleet)
    if rackless := fleet.without_a_rack:
        problems[Problem("setup.no_rack", "L11 needs its 'rack' in the inventory")] = rackless
    lacks_prefix = bool(sudoers) and not fleet.launcher.privileged
    troubled = {host for each in problems.values() for host in each}
    ready = [host for host in names if host not in troubled]
    widest_first = sorted(problems.items(), key=lambda item: -len(item[1]))
    if as_json:
        listed = [{**problem._asdict(), "hosts": each} for problem, each in widest_first]
        answer = {
            "ready": ready,
            "problems": listed,
            "sudoers": [{"hosts": each, "lines": lines} for lines, each in sudoers.items()],
            "add_to_launcher": _PREFIX if lacks_prefix else None,
            "before_l12": before_l12,
        }
        typer.echo(json.dumps(answer, indent=2))
    else:
        for problem, each in widest_first:
            gates = f"{fold_names(problem.gates)} cannot be judged: " if problem.gates else ""
            typer.echo(printable(f"{fold(each)}: {gates}{problem.message}"))
        for lines, each in sudoers.items():
            typer.echo(f"{fold(each)}: add these lines with `visudo -f /etc/sudoers.d/burnin`:")
            for line in lines:
                typer.echo(f"  {printable(line)}")
        if lacks_prefix:
            typer.echo(f"Add this under 'launcher' in the inventory:\n  {_PREFIX}")
        if before_l12:
            typer.echo(f"Before L12: {before_l12}")
        summary = f"Ready: {len(ready):,} of {counted(len(names), 'server')}"
        typer.secho(summary, fg="yellow" if troubled else "green")
    raise typer.Exit(1 if troubled else 0)


def _fleet(path: Path | None, hosts: str | None) -> Inventory:
    if path:
        whole = read_inventory(path)
        return whole if hosts is None else whole.only(hosts, "--hosts")
    if hosts is not None:
        return inventory_of_hosts(hosts, "--hosts")
    return inventory_of_this_machine(local_host())


def _resolve(name: str) -> tuple[Profile, list[Load]]:
    """The profile with its markers' gates, and with no device facts taken from this machine."""
    from pytest_burnin.plugin.planning.profile_resolver import Resolved

    stated, resolved = Draft(name, Path(), "the profile").device, Resolved(name)
    return resolved.profile.model_copy(update={"device": stated}), resolved.site_loads
