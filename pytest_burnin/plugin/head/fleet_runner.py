"""Runs the tests that take `fleet`. They need no hardware, so the head runs them itself."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping

import pytest

from pytest_burnin.gates.peers import Peers
from pytest_burnin.launch.messages import Message, decode, encode
from pytest_burnin.plugin import ordering
from pytest_burnin.plugin.collection import check_of
from pytest_burnin.plugin.head.deadline import Deadline
from pytest_burnin.plugin.head.recorder import Recorder
from pytest_burnin.plugin.worker.runner import Runner
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.results.records import PlannedTest


def run_here(
    session: pytest.Session,
    assignment: Assignment,
    items: Mapping[str, pytest.Item],
    on_message: Callable[..., None],
    peers: Peers | None = None,
) -> None:
    """In this process. `items` are by id."""
    checks = {test.id: check_of(items[test.id]) for test in assignment.tests}
    runner = Runner(assignment, lambda message: on_message(decode(encode(message))), peers)
    runner.run(session, checks)


def compare_servers(
    session: pytest.Session,
    items: Mapping[str, pytest.Item],
    assignment_for: Callable[[str, list[PlannedTest]], Assignment],
    peers: Peers,
    recorder: Recorder,
    should_abort: Callable[[], object],
    check_timeout: float,
) -> None:
    """`items` are the tests to run. A server that was halted half way is not compared."""
    run = recorder.run
    owed, halted = defaultdict(list), set()
    for test in run.unreported:
        if test.id in items:
            owed[test.target].append(test)
        else:
            halted.add(test.target)

    def on_message(message: Message) -> None:
        """A failure carries the evidence of the load whose figure it judged."""
        if message["event"] == "result" and message["findings"]:
            test = run.tests[message["test"]["id"]]
            for source in run.results(test.target, ordering.source_of(test.gate) or ""):
                message["attachments"] += source.attachments
        recorder.on_message(message)

    def compare(target: str, tests: list[PlannedTest]) -> None:
        cut_short = {
            b.test.gate: b.findings for b in run.briefs(target) if b.unfinished and not b.proven
        }
        rest = []
        for test in tests:
            findings = cut_short.get(ordering.source_of(test.gate) or "")
            if findings and findings[0].severity == "error":
                recorder.record_not_run([test], findings[0])
            elif check_of(items[test.id]) in deadline.overran:  # once is long enough
                recorder.record_not_run([test], deadline.finding)
            else:
                rest.append(test)
        if rest:
            run_here(session, assignment_for(target, rest), items, on_message, peers)

    config, deadline = session.config, Deadline(check_timeout)
    with contextlib.ExitStack() as stack:
        if not (config.option.usepdb or config.option.trace):
            config.pluginmanager.register(deadline)
            stack.callback(config.pluginmanager.unregister, deadline)
        for target, tests in owed.items():
            if not should_abort() and target not in halted:
                compare(target, tests)
