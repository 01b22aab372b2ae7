"""What the level did to each link, from its counters at the start and at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_burnin.checks.network.link_result import Claim, counting, doubt
from pytest_burnin.diagnosis.hardware.port_counters import (
    Counters,
    bytes_carried,
    error_rate,
    port_findings,
)
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import number
from pytest_burnin.results.parts import Part


class Span(NamedTuple):
    """One end of a link."""

    end: str
    kind: str
    before: Counters
    after: Counters
    seconds: float

    def findings(self, errors_per_hour: float) -> list[Finding]:
        return port_findings(*self, errors_per_hour)


@dataclass(frozen=True)
class Wear:
    link: Part
    host: str | None
    spans: Sequence[Span] = ()
    trouble: Finding | None = None  # seen without the counters, or why there are none

    def faults(self) -> Claim:
        """Flaps, retrains and the like. Errors that are judged by their rate are left out."""
        findings = [each for span in self.spans for each in span.findings(math.inf)]
        return counting(self.link, self.host, [*findings, *filter(None, [self.trouble])])

    def error_rate(self, limit: float | None) -> Claim:
        if not self.spans:
            return self._unread()
        findings = tuple(
            finding
            for span in self.spans
            for finding in span.findings(math.inf if limit is None else limit)
            if finding.severity == "error" or finding.signature == "port.errors"
        )
        worst = max(error_rate(span.before, span.after, span.seconds) for span in self.spans)
        return Claim(self.link, self.host, worst, findings)

    def traffic(self, least: float | None) -> Claim:
        """GB, in its quieter direction."""
        if not self.spans:
            return self._unread()
        carried = [bytes_carried(span.kind, span.before, span.after) for span in self.spans]
        if not (known := [min(a, b) for a, b in carried if a is not None and b is not None]):
            return doubt(self.link, self.host, "link.uncounted", "its traffic could not be counted")
        value = min(known) / 1e9
        if least is None or value >= least:
            return Claim(self.link, self.host, value)
        said = f"it is not proven, as it carried only {number(value)} GB in its quieter direction"
        finding = Finding("fail", "link.idle", f"{said}, gate is at least {number(least)}")
        return Claim(self.link, self.host, value, (finding,))

    def _unread(self) -> Claim:
        assert self.trouble
        return counting(self.link, self.host, [replace(self.trouble, severity="error")])
