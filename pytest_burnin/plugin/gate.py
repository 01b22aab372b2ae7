"""The `gate` fixture: the limit under test."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pytest_burnin.diagnosis import limits
from pytest_burnin.plugin.collection import key_of
from pytest_burnin.results.faults import CannotJudge, Fault, Finding, NotApplicable
from pytest_burnin.results.records import Measurement, Reading
from pytest_burnin.spec.profile import GateSpec
from pytest_burnin.targets.gpus import Gpu


def _as_number(value: object) -> float | None:
    if isinstance(value, Reading):
        value = value.value
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


@dataclass(frozen=True)
class _Value:
    part: object
    number: float
    what: str
    explanation: str


class Gate:
    def __init__(
        self,
        name: str,
        spec: GateSpec,
        host: str,
        on_fault: Callable[[Finding], None],
        gpu: Gpu | None = None,
    ) -> None:
        """A lone value is about `gpu` if there is one, and else about the server."""
        self.name = name
        self.key = key_of(name)
        self.unit = spec.unit
        self.limit = spec.limit
        self.measurements: list[Measurement] = []
        self._host = host
        self._on_fault = on_fault
        self._subject = gpu
        self._findings: list[Finding] = []
        self._seen: set[object] = set()
        self._values: list[_Value] = []
        self._without_peers: dict[int, _Value] = {}  # by place in `measurements`
        self._unjudged: dict[str, str] = {}

    def check(self, values: Any, *, what: str | None = None) -> None:
        """Judge a number, or a mapping of GPUs or part names to numbers, and raise for all misses.

        A `Reading` may stand for a number, and a `Fault` is raised as it is. `what` follows the
        unit in the failure's sentence, in place of the gate's key.
        """
        by_part = self._by_part(values)
        self._seen.update(by_part or [None])
        findings = [] if by_part else self._cannot_judge(None, "there was no measurement")
        measured = []
        for part, value in by_part.items():
            if isinstance(value, Fault):
                findings += value.findings
            elif isinstance(value, NotApplicable):
                self._unjudged[self._describe(part)] = str(value)
            elif (number := _as_number(value)) is None:
                findings += self._cannot_judge(part, f"{value!r:.60} is not a finite number")
            else:
                explanation = value.explanation if isinstance(value, Reading) else ""
                measured.append(_Value(part, number, what or self.key, explanation))
        self._values += measured
        for value in measured:
            peers = _peers(value, measured)
            if self.limit.below_peers is not None and not peers:
                self._without_peers[len(self.measurements)] = value
            measurement, missed = self._judge(value, peers)
            self.measurements.append(measurement)
            findings += missed
        if findings:
            self._findings += findings
            raise Fault.of(findings)

    def record(self, name: str, values: Any, unit: str) -> None:
        """Put further numbers in the reports, without judging them."""
        for part, value in self._by_part(values).items():
            if (number := _as_number(value)) is not None:
                self.measurements.append(
                    Measurement(f"{self.name}.{name}", self._describe(part), number, unit)
                )

    def _by_part(self, values: Any) -> dict[object, Any]:
        return dict(values) if isinstance(values, Mapping) else {self._subject: values}

    def _describe(self, part: object) -> str:
        if part is None:
            return self._host
        return str(part) if isinstance(part, Gpu) else f"{self._host} {part}"

    def _cannot_judge(self, part: object, problem: str) -> list[Finding]:
        name = self._describe(part)
        message = f"{name}: {self.name} could not be judged: {problem}"
        return CannotJudge(message, signature=f"{self.name}.unmeasured", parts=[name]).findings

    def _judge(self, value: _Value, peers: list[float]) -> tuple[Measurement, list[Finding]]:
        name = self._describe(value.part)
        miss = limits.judge(value.number, peers, self.limit, self.unit, value.what)
        held = miss is None if limits.can_judge(self.limit, peers) else None
        measurement = Measurement(self.name, name, value.number, self.unit, self.limit, held)
        if miss is None:
            return measurement, []
        signature = f"{self.name}.below_peers" if miss.against_peers else self.name
        finding = Finding(
            "fail", signature, f"{name}: {value.explanation or miss.sentence}", [name]
        )
        self._on_fault(finding)
        return measurement, [finding]

    # The rest is for the plugin, once the test is over.

    def conclude(self) -> list[Finding]:
        """All that was missed, even if the check caught the exception.

        Parts that were checked one call at a time are compared with each other only now.
        """
        for place, value in self._without_peers.items():
            if not (peers := _peers(value, self._values)):
                self._unjudged[self._describe(value.part)] = "no like part to compare with"
            elif self.measurements[place].held is not False:
                self.measurements[place], missed = self._judge(value, peers)
                self._findings += missed
        return self._findings

    def omissions(self, gpus: list[Gpu]) -> list[Finding]:
        """Why a test that raised nothing is still no pass."""
        if not self._seen:
            message = f"{self._host}: the check took gate {self.name} and never called gate.check()"
            return CannotJudge(message, signature="gate.unchecked").findings
        if not any(isinstance(part, Gpu) for part in self._seen):
            return []
        return [
            finding
            for gpu in gpus
            if gpu not in self._seen
            for finding in self._cannot_judge(gpu, "the check gave no value for this GPU")
        ]

    def not_judged(self) -> tuple[bool, str]:
        """Whether nothing at all was judged, and why some or all of it was not."""
        reason = "; ".join(dict.fromkeys(self._unjudged.values()))
        if 0 < len(self._unjudged) < len(self._seen):
            reason = f"for {', '.join(self._unjudged)}: {reason}"
        return all(measurement.held is None for measurement in self.measurements), reason


def _peers(value: _Value, among: list[_Value]) -> list[float]:
    model = getattr(value.part, "model", None)
    by_part = {
        other.part: other.number
        for other in among
        if other.part != value.part
        and (other.what, getattr(other.part, "model", None)) == (value.what, model)
    }
    return list(by_part.values())
