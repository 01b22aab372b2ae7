"""Which level a run is, and what its targets are."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from pathlib import Path

import pytest

from pytest_burnin.plugin.suites import in_shipped_suites, suites_around
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.spec.layer import LEVELS, Level

LEVEL_OF: dict[str, Level] = {
    **dict.fromkeys(("server", "gpus", "gpu"), "l10"),
    "rack": "l11",
    "cluster": "l12",
}

_ONE_LEVEL = "one run is one level: suites/l10, suites/l11 or suites/l12"


def level_asked_for(config: pytest.Config, named: Draft | None, resumed: Level | None) -> Level:
    """By the shipped suite that is named; else by where the profile lists the check files, or by
    the fixtures that they take."""
    here, root = config.invocation_params.dir, config.rootpath
    shipped: set[Level] = set()
    own: set[Level] = set()
    for argument in config.option.file_or_dir if resumed else config.args:
        if (path := in_shipped_suites(argument, here, root)) and (suites := suites_around(path)):
            shipped.update(
                lv for lv in LEVELS if path == suites or path.is_relative_to(suites / lv)
            )
        else:
            own |= _levels_of(argument.partition("::")[0], here, root, named)
    if resumed and shipped - {resumed}:
        raise SpecError("--burnin-resume", f"that run was of {resumed}")
    if not resumed and len(levels := shipped or own) > 1:
        raise SpecError(f"the arguments are of {' and '.join(sorted(levels))}", _ONE_LEVEL)
    return resumed or next(iter(shipped or own), "l10")


def _levels_of(written: str, here: Path, root: Path, named: Draft | None) -> set[Level]:
    path = (here / written).resolve()
    listed = {
        level
        for level, checks in (named.checks if named else {}).items()
        for check in checks
        if Path(check.file).is_relative_to(path)
        or os.path.abspath(here / written) in (str(base / str(check.id)) for base in (here, root))
    }
    if listed:
        return {min(listed)}
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        taken = {argument.arg for function in functions for argument in function.args.args}
        ours = (taken - {function.name for function in functions}) & {"rack", "cluster"}
        return {LEVEL_OF[name] for name in ours}
    return set()


def groups_of(level: Level, inventory: Inventory, local: bool) -> dict[str, list[str]]:
    """The hosts of each rack, or of the cluster. L10 has none."""
    hosts = list(inventory.attributes)
    if level == "l10":
        return {}
    if local:
        return {hosts[0]: hosts}
    if level == "l12":
        return {_apart_from(hosts, "cluster"): hosts}
    racks: dict[str, list[str]] = {}
    for host, attributes in inventory.attributes.items():
        racks.setdefault(attributes.get("rack", ""), []).append(host)
    if inventory.without_a_rack:
        raise SpecError("the inventory", f"L11 needs a 'rack' for {fold(inventory.without_a_rack)}")
    groups: dict[str, list[str]] = {}
    for rack, members in racks.items():
        name = _apart_from(hosts, re.sub(r"[^A-Za-z0-9_.]+", "-", rack).strip("-.") or "rack")
        if name.lower() in map(str.lower, groups):
            raise SpecError("the inventory", f"two racks are called {name}, written differently")
        groups[name] = members
    return groups


def _apart_from(hosts: list[str], name: str) -> str:
    """A fault of the whole must not read as one server's."""
    return _apart_from(hosts, f"{name}-all") if name in hosts else name
