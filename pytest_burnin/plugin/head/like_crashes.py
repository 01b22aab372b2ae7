"""A `gpu` test that crashes or hangs alike on every GPU points to the host or the software.

Each test sees one GPU, maybe in a worker of its own, so only the head can tell. It holds such a
failure back until another GPU's test has ended in some other way.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pytest_burnin.diagnosis.crashes.crash_cause import could_be_software
from pytest_burnin.results.common_cause import is_all
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import PlannedTest, Result, SeenFault
from pytest_burnin.results.run import Run

_Check = tuple[str, str]  # a server, and a test's id without its GPU


def _check_of(test: PlannedTest) -> _Check | None:
    name, _, parameters = test.id.partition(f"[{test.target}")
    common, found = re.subn(r"-gpu\d+(?=[]-])", "", parameters, count=1)
    return (test.target, name + common) if found else None


def _crash_in(findings: Sequence[Finding]) -> str | None:
    """Its signature, if nothing else failed."""
    failures = [finding for finding in findings if finding.severity == "fail"]
    is_alone = len({finding.signature for finding in failures}) == 1
    return failures[0].signature if is_alone and could_be_software(failures[0]) else None


class LikeCrashes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._held: dict[_Check, list[Result | SeenFault]] = defaultdict(list)

    def sift(self, event: Result | SeenFault) -> list[Result | SeenFault]:
        """What may be journalled, now that `event` has come."""
        is_result = isinstance(event, Result)
        test = event.test if isinstance(event, Result) else self._run.tests[event.test]
        crash = _crash_in(_findings_of(event))
        if not (crash or (is_result and self._held)) or not (check := _check_of(test)):
            return [event]
        held = self._held[check]
        held.append(event)
        is_unlike = any(_check_of(brief.test) == check for brief in self._run.briefs(test.target))
        if is_unlike or any(not crash or _crash_in(_findings_of(e)) != crash for e in held):
            return self._held.pop(check)
        planned = sum(
            t.target == test.target and _check_of(t) == check for t in self._run.unreported
        )
        if planned > 1 and not is_all(sum(isinstance(each, Result) for each in held), planned):
            return []
        return _settled(self._held.pop(check))

    def release(self) -> list[Result | SeenFault]:
        """The run is cut short, so the other GPUs will not be tried."""
        return [event for check in list(self._held) for event in _settled(self._held.pop(check))]


def _findings_of(event: Result | SeenFault) -> list[Finding]:
    return event.findings if isinstance(event, Result) else [event.finding]


def _settled(held: list[Result | SeenFault]) -> list[Result | SeenFault]:
    results = [each for each in held if isinstance(each, Result)]
    if len(results) < 2:
        return held
    why = f"all {len(results)} devices did the same, so the cause is not isolated"

    def excused(finding: Finding) -> Finding:
        if finding.severity != "fail":
            return finding
        return replace(finding, severity="error", message=f"{finding.message}; {why}")

    return [replace(r, outcome="error", findings=list(map(excused, r.findings))) for r in results]
