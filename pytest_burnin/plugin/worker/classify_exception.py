"""Decides what an exception in a test means. The cause decides, never pytest's phase."""

from __future__ import annotations

from dataclasses import dataclass, field

import pytest

from pytest_burnin.diagnosis.crashes.assertions import RunningCheck, own_assertion
from pytest_burnin.results.faults import Fault, Finding, NotApplicable, TooFewServers
from pytest_burnin.results.parts import Part
from pytest_burnin.results.records import Outcome


@dataclass
class Causes:
    """Gathered over a test's set-up, call and teardown."""

    findings: list[Finding] = field(default_factory=list)
    tracebacks: list[str] = field(default_factory=list)
    excuse: tuple[Outcome, str] | None = None
    skipped_itself: bool = False

    def add(self, error: BaseException, item: pytest.Item, host: str, shown_as: str) -> None:
        """`shown_as` is pytest's traceback, which is kept only where the code is in question."""
        if isinstance(error, Fault):
            self.findings += [
                finding if finding.parts else finding.about(Part(host))
                for finding in error.findings
            ]
        elif isinstance(error, NotApplicable):
            self.excuse = ("not_applicable", str(error))
        elif isinstance(error, TooFewServers):
            self.excuse = ("skipped", str(error))
        elif isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            self.excuse = ("skipped", f"skipped: {error.msg or 'no reason given'}")
            self.skipped_itself = True
        elif inner := getattr(error, "exceptions", None):  # several teardowns failed
            for each in inner:
                self.add(each, item, host, shown_as)
        else:
            if said := own_assertion(error, RunningCheck.module):
                name = getattr(item, "originalname", item.name)
                message = f"{host}: {said}"
                self.findings.append(Finding("fail", f"assertion.{name}", message, [host]))
            else:
                first_line = str(error).strip().partition("\n")[0]
                if isinstance(error, pytest.FixtureLookupError):
                    first_line = error.msg or f"there is no fixture {error.argname!r}"
                message = f"{host}: the check raised {type(error).__name__}: {first_line}"
                self.findings.append(Finding("error", "check.exception", message))
            if shown_as not in self.tracebacks:
                self.tracebacks.append(shown_as)

    def add_failed_report(self, host: str, shown_as: str) -> None:
        """Another plugin failed the test without an exception, so the cause is unknown."""
        first_line = shown_as.strip().partition("\n")[0]
        message = f"{host}: a plugin failed the check: {first_line}"
        self.findings.append(Finding("error", "check.failed_by_plugin", message))
        self.tracebacks.append(shown_as)
