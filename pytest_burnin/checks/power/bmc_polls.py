"""A check's own readings from the BMCs, all through its load."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pytest_burnin.checks.power.meter_series import Timetable
from pytest_burnin.probes.bmc.client import Bmc
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.results.records import Part
from pytest_burnin.targets.group.fixtures import Group
from pytest_burnin.targets.group.node import PerServer
from pytest_burnin.targets.group.out_of_band import about, facility_of
from pytest_burnin.targets.group.polling import Poll, Value


@contextmanager
def poll_bmcs(rack: Group, ask: Callable[[Bmc], Value | None]) -> Iterator[PerServer[list[Value]]]:
    """Once the block ends, each server has its BMC's answers, or a fault if they have a gap."""
    facility, began = facility_of(rack), rack.backend.monotonic()
    facility.require_bmcs("this check")
    polls = {each: Poll(partial(facility.ask_bmc, each.name, ask), rack.backend) for each in rack}
    answers: PerServer[list[Value]] = PerServer()
    with facility.polling(list(polls.values())):
        yield answers
    ended = rack.backend.monotonic()
    for server, poll in polls.items():
        samples = [(at, value) for at, value in poll.samples if value is not None]
        answers[server] = [value for _, value in samples]
        if gap := Timetable(began, ended, ended).shortfall([at for at, _ in samples]):
            problem = poll.problem or CannotJudge(gap, signature="bmc.no_reading")
            answers[server] = about(Part.at(server.name, "BMC"), problem)
