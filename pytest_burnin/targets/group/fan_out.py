"""Works on many servers at once, with a thread for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pytest_burnin.diagnosis.crashes.assertions import RunningCheck, own_assertion
from pytest_burnin.launch.fan_out import fan_out
from pytest_burnin.results.faults import Fault, HardwareFault, NotApplicable
from pytest_burnin.results.parts import Part
from pytest_burnin.targets.gpus import Value
from pytest_burnin.targets.group.node import Node, PerServer


def side_by_side(
    servers: Sequence[Node],
    work: Callable[[Node], Value],
    on_fault: Callable[[Node, Fault], Fault],
    meanwhile: Callable[[list[Node], float], None],
) -> PerServer[Value]:
    """`meanwhile` is called each second, with the busy servers and the seconds that passed."""

    def attempt(server: Node) -> Any:
        server.backlog.doing = ""
        try:
            return work(server)
        except NotApplicable as excuse:
            return excuse
        except BaseException as error:
            if not isinstance(own := _of_the_server(error, server), Fault):
                raise
            return on_fault(server, own)

    calls = {server: partial(attempt, server) for server in servers}
    return PerServer(fan_out(calls, meanwhile=meanwhile))


def _of_the_server(error: BaseException, server: Node) -> BaseException:
    """What goes wrong in one server's share of the work is that server's."""
    if said := own_assertion(error, RunningCheck.module):
        error = HardwareFault(said, signature="assertion")
    if not isinstance(error, Fault) or all(finding.parts for finding in error.findings):
        return error
    findings = [f if f.parts else f.about(Part(server.name)) for f in error.findings]
    for finding in findings:
        server.backlog.fault(finding)
    return Fault.of(findings)
