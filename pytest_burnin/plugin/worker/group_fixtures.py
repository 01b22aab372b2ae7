"""A worker takes hold of its rack or cluster."""

from __future__ import annotations

import contextlib
from typing import TypeVar

import pytest

from pytest_burnin.launch.launcher import launcher_for
from pytest_burnin.launch.multiplexer import make_room_for
from pytest_burnin.plugin.worker.runner import RUNNER
from pytest_burnin.results.faults import CannotJudge, TooFewServers
from pytest_burnin.targets.group.fixtures import Group, GroupSettings
from pytest_burnin.targets.group.leak_monitor import LeakWatch

Kind = TypeVar("Kind", bound=Group)


def grab_group(kind: type[Kind], request: pytest.FixtureRequest) -> Kind:
    runner = request.config.stash[RUNNER]
    assignment, orders = runner.assignment, runner.assignment.group
    assert orders
    if (room := make_room_for(2 * len(orders.hosts))) < len(orders.hosts):
        problem = f"the head may open files for only {room:,} servers; raise `ulimit -Hn`"
        raise CannotJudge(problem, signature="setup.open_files")
    launcher = launcher_for(orders.inventory)
    with contextlib.suppress(CannotJudge):  # the head has already had its say on that
        launcher.reserve(orders.seconds, orders.seconds)
    settings = GroupSettings(
        assignment.target,
        orders.hosts,
        orders.inventory,
        launcher,
        assignment.profile,
        assignment.profile.lengths[assignment.length],
        assignment.seed,
        assignment.stagger,
        orders.dead_after,
        orders.sent,
        orders.attempt,
        assignment.level,
    )
    runner.group = group = kind(settings, runner.events, orders.histories)
    request.addfinalizer(group.release)
    group.grab()
    leaks = LeakWatch(group)
    request.addfinalizer(leaks.stop)
    leaks.start()
    if not len(group):
        raise TooFewServers("none of its servers could take part")
    return group
