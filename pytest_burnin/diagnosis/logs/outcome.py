"""The findings and notes drawn from one tool's output."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_burnin.results.faults import Finding, Severity
from pytest_burnin.results.parts import Part


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # of each finding, without its part
    notes: list[str] = field(default_factory=list)  # worth knowing, but no fault

    def add(self, severity: Severity, signature: str, message: str, part: str | Part = "") -> None:
        """`part` may be only the words by which the tool names it."""
        finding = Finding(severity, signature, message)
        named = Part("", part) if isinstance(part, str) else part
        self.findings.append(finding.about(named) if named.name else finding)
        self.words.append(message)

    def cut_short(self, why: str) -> None:
        self.add("error", "output.incomplete", f"{why}, so a fault may be missing from it")
