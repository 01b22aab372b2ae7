"""One run, folded from its journal, and the verdicts that follow from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import (
    Attachment,
    Gap,
    Outcome,
    Plan,
    PlannedTest,
    Result,
    SeenFault,
)

Verdict = Literal["pass", "fail", "error", "incomplete"]


class Cause(NamedTuple):
    """One finding, with all the tests that it brought down."""

    finding: Finding
    tests: list[PlannedTest]


def outcome_of(findings: Sequence[Finding]) -> Outcome:
    return "fail" if any(finding.severity == "fail" for finding in findings) else "error"


class Run:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stopped: str | None = None
        self._results: dict[str, list[Result]] = {target: [] for target in plan.devices}
        self._tests = {test.id: test for test in plan.tests}
        self._unreported = dict(self._tests)
        self._faults: list[SeenFault] = []
        self._attachments: dict[str, list[Attachment]] = defaultdict(list)

    def add_result(self, result: Result) -> None:
        self._results[result.test.target].append(result)
        self._unreported.pop(result.test.id, None)

    def add_fault(self, fault: SeenFault) -> None:
        self._faults.append(fault)

    def add_attachment(self, test_id: str, attachment: Attachment) -> None:
        self._attachments[test_id].append(attachment)

    @property
    def targets(self) -> list[str]:
        return list(self._results)

    @property
    def unreported(self) -> list[PlannedTest]:
        return list(self._unreported.values())

    def results(self, target: str) -> list[Result]:
        return self._results[target]

    def result_from(self, test: PlannedTest, finding: Finding, start: float, stop: float) -> Result:
        """The result of a test that could not report its own, with the evidence it left."""
        return Result(
            test,
            outcome_of([finding]),
            start,
            stop,
            servers=[test.target],
            findings=[finding],
            attachments=list(self._attachments[test.id]),
        )

    def results_owed(self, cause: str, now: float) -> list[Result]:
        """What must be added before the run is whole.

        That is an error for each test that never reported, and a failure for each fault that was
        seen but is in no result, because its gate was left out or the run was cut short.
        """
        not_run = Finding("error", "run.cut_short", f"not judged: {cause}")
        owed = [self.result_from(test, not_run, now, now) for test in self.unreported]
        return self._unclaimed_faults() + owed

    def _unclaimed_faults(self) -> list[Result]:
        claimed = {
            (finding.signature, *finding.parts)
            for results in self._results.values()
            for result in results
            for finding in result.findings
            if finding.severity == "fail"
        }
        waived = {
            (target, gap.what)
            for target, gaps in self.plan.gaps.items()
            for gap in gaps
            if gap.kind == "waived"
        }
        owed: dict[str, Result] = {}
        for fault in self._faults:
            finding, during = fault.finding, self._tests[fault.test]
            key = (finding.signature, *finding.parts)
            of_the_server = (finding.signature, during.target)  # as when every GPU showed it
            if {key, of_the_server} & claimed or (during.target, finding.signature) in waived:
                continue
            claimed.add(key)
            module = during.id.partition("::")[0]
            test_id = f"{module}::fault_seen[{during.target}-{finding.signature}]"
            if test_id in owed:
                owed[test_id].findings.append(finding)
                continue
            owed[test_id] = self.result_from(during, finding, fault.time, fault.time)
            owed[test_id].test = replace(
                self._reproducing(finding, during),
                id=test_id,
                gate=None,
                description="A fault seen under load that no finished check reported.",
            )
        return list(owed.values())

    def _reproducing(self, finding: Finding, during: PlannedTest) -> PlannedTest:
        """A shared load runs during its first test, whose repro may load another number type."""
        module, key = during.id.partition("::")[0], finding.signature.rpartition(".")[2]
        alike = [
            test
            for test in self.plan.tests
            if (test.target, test.id.partition("::")[0]) == (during.target, module)
            and (test.gate or "").endswith(f".{key}")
        ]
        return min(alike, key=lambda test: test.gate != finding.signature, default=during)

    def causes(self, target: str) -> list[Cause]:
        causes: dict[tuple[str, str], Cause] = {}
        for result in self._results[target]:
            for finding in result.findings:
                key = (finding.signature, finding.message)
                causes.setdefault(key, Cause(finding, [])).tests.append(result.test)
        return sorted(causes.values(), key=lambda cause: cause.finding.severity != "fail")

    def gaps(self, target: str) -> list[Gap]:
        gaps = list(self.plan.gaps.get(target, []))
        for result in self._results[target]:
            what = result.test.gate or result.test.id
            if result.outcome == "skipped":
                gaps.append(Gap("left_out", what, result.reason))
            elif result.reason and result.outcome != "waived":
                gaps.append(Gap("not_applicable", what, result.reason))
        return list(dict.fromkeys(gaps))

    def notes(self, target: str) -> list[str]:
        results = self._results[target]
        return [f"{r.test.gate or r.test.id}: {note}" for r in results for note in r.notes]

    def verdict(self, target: str) -> Verdict:
        outcomes = {result.outcome for result in self._results[target]}
        if "fail" in outcomes:
            return "fail"
        if "error" in outcomes:
            return "error"
        if "pass" not in outcomes or any(gap.kind == "left_out" for gap in self.gaps(target)):
            return "incomplete"
        return "pass"


class StoredRun(NamedTuple):
    run: Run
    folder: Path
    label: str = ""  # tells it from the others in a merged report
