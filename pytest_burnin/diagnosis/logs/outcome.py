"""The findings and notes drawn from one tool's output."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_burnin.results.faults import Finding, Severity


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # worth knowing, but no fault

    def add(self, severity: Severity, signature: str, message: str, part: str = "") -> None:
        sentence = f"{part}: {message}" if part else message
        self.findings.append(Finding(severity, signature, sentence, [part] if part else []))

    def cut_short(self, why: str) -> None:
        self.add("error", "output.incomplete", f"{why}, so a fault may be missing from it")
