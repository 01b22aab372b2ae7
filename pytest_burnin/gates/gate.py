"""The `gate` fixture: the limit under test."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from pytest_burnin.diagnosis.measurements import limits
from pytest_burnin.gates.p2p_matrix import blame_pairs
from pytest_burnin.plugin.collection import key_of
from pytest_burnin.results.faults import CannotJudge, Fault, Finding, NotApplicable
from pytest_burnin.results.records import (
    EXTREME_PAIRS,
    OWN_FLOOR,
    Ballot,
    Measurement,
    Part,
    Reading,
    Unmeasured,
)
from pytest_burnin.spec.profile import GateSpec
from pytest_burnin.targets.gpus import Gpu

_NO_LIMIT = "the profile sets no limit"
_PROVISIONAL = "this limit is provisional, so confirm it or change it in the profile"
_SLOW = "this limit is provisional, so nothing is condemned; look at power, cooling and settings"
_SHARED = "only other servers can show whether the fault is its own, or the hall's"
_MOST_PAIRS_LISTED = 3
_MOST_NAMED = 16
_MOST_PEERS_DESCRIBED = 512  # the cost grows with their square


def _as_number(value: object) -> float | None:
    if isinstance(value, Reading):
        value = value.value
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


@dataclass(frozen=True)
class _Value:
    part: object
    reading: Reading
    what: str


class Gate:
    def __init__(
        self,
        name: str,
        spec: GateSpec,
        host: str,
        on_fault: Callable[[Finding], None],
        gpu: Gpu | None = None,
        members: Collection[str] = (),
        slow_below: float | None = None,
    ) -> None:
        """A lone value is about `gpu` if there is one, and else about the target."""
        self._members = set(members)
        self.name = name
        self.key = key_of(name)
        self.unit = spec.unit
        self.limit = spec.limit
        self.slow_below = slow_below  # a whole server that is so slow is left to the fleet's gates
        self.measurements: list[Measurement] = []
        self.notes: list[str] = []
        self.ballots: list[Ballot] = []
        self._spec = spec
        self._host = host
        self._on_fault = on_fault
        self._subject = gpu
        self._findings: list[Finding] = []
        self._seen: set[object] = set()
        self._values: list[_Value] = []
        self._without_peers: dict[int, _Value] = {}  # by place in `measurements`
        self._unjudged: dict[str, str] = {}
        self._answered: set[object] = set()  # the parts that gave a value, or had none to give

    def check(self, values: Any, *, what: str | None = None) -> None:
        """Judge a number, or a mapping of GPUs or part names to numbers, and raise for all misses.

        A `Reading` may stand for a number, and a `Fault` is raised as it is. `what` follows the
        unit in the failure's sentence, in place of the gate's key.
        """
        measured, findings = self._sort(self._by_part(values), what)
        self._values += measured
        compares = self.limit.below_peers is not None or len(measured) <= _MOST_PEERS_DESCRIBED
        for value in measured:
            peers = _peers(value, measured) if compares else []
            if self.limit.below_peers is not None and not peers:
                self._without_peers[len(self.measurements)] = value
            measurement, missed = self._judge(value, peers)
            self.measurements.append(measurement)
            if value.reading.floor is not None:
                self.record(OWN_FLOOR, {value.part: value.reading.floor}, self.unit)
            findings += missed
        self._raise(findings)

    def check_pairs(self, values: Mapping[Any, Any], *, what: str | None = None) -> None:
        """As `check`, for values by (source, target). A bad row or column blames its one part."""
        measured, findings = self._sort(dict(values), what)
        if odd := [v.part for v in measured if not isinstance(v.part, tuple) or len(v.part) != 2]:
            raise TypeError(f"check_pairs() takes keys of (source, target), not {odd[0]!r}")
        cells: dict[Any, _Value] = {value.part: value for value in measured}
        misses = {
            pair: miss
            for pair, value in cells.items()
            if (miss := self._miss(value, _peers(value, measured)))
        }
        blamed, unexplained = blame_pairs(cells, misses)
        ends = dict.fromkeys(end for pair in cells for end in pair)
        self._seen.update(ends)
        for part in ends:
            own = blamed.get(part) or [pair for pair in cells if part in pair]
            typical = statistics.median_low(cells[pair].reading.value for pair in own)
            self.measurements.append(self._measurement(part, typical, part not in blamed))
        # Medians alone could not be judged by an amended limit.
        for name, pick in zip(EXTREME_PAIRS, (min, max), strict=True) if cells else ():
            self.record(name, pick(cell.reading.value for cell in cells.values()), self.unit)

        def report(part: object, pairs: list[Any], opening: str) -> None:
            first = min(pairs, key=lambda pair: misses[pair].provisional)
            value, miss = cells[first], misses[first]
            route = " to ".join(getattr(end, "name", str(end)) for end in first)
            sentence = f"{opening}; {route}: {value.reading.explanation or miss.sentence}"
            findings.extend(self._missed(part, Reading(0, sentence), miss))

        for part, pairs in blamed.items():
            of_all = sum(part in pair for pair in cells)
            report(part, pairs, f"{len(pairs)} of the {of_all} pairs that it is in missed the gate")
        for pair in unexplained:
            self.measurements.append(self._measurement(pair, cells[pair].reading.value, False))
            if len(unexplained) <= _MOST_PAIRS_LISTED:
                report(pair, [pair], "which end is at fault is not isolated")
        if len(unexplained) > _MOST_PAIRS_LISTED:
            share = f"{len(unexplained)} of {len(cells)} pairs missed the gate"
            report(None, unexplained, f"{share}, and the part is not isolated")
        self._raise(findings)

    def record(self, name: str, values: Any, unit: str) -> None:
        """Put further numbers in the reports, without judging them."""
        for part, value in self._by_part(values).items():
            if (number := _as_number(value)) is not None:
                self.measurements.append(
                    Measurement(f"{self.name}.{name}", self._describe(part), number, unit)
                )

    def cast(self, ballots: Mapping[Any, tuple[str, str]]) -> None:
        """For `fleet.outvoted`: by part, what must be alike in two parts, and a digest."""
        self.ballots += [Ballot(self._describe(part), *ballot) for part, ballot in ballots.items()]

    def note(self, *sentences: str) -> None:
        """Put what a reader should know in the reports, whatever the outcome."""
        self.notes += map(str, sentences)

    def _by_part(self, values: Any) -> dict[object, Any]:
        if not isinstance(values, Mapping):
            return {self._subject: values}
        return {Part(k, "") if k in self._members else k: value for k, value in values.items()}

    def _sort(
        self, by_part: dict[object, Any], what: str | None
    ) -> tuple[list[_Value], list[Finding]]:
        """The numbers, and the findings for all that is not one."""
        self._seen.update(by_part or [None])
        findings = [] if by_part else self._cannot_judge(None, "there was no measurement")
        measured, first = [], next(iter(by_part.values()), None)
        alike = isinstance(first, Unmeasured) and len(by_part) > 1
        alike = alike and all(first == other for other in by_part.values())
        for part, value in by_part.items():
            if not self._spec.has_limit:
                self._unjudged[self._describe(part)] = _NO_LIMIT
            if not isinstance(value, Fault | Unmeasured) or not self._spec.has_limit:
                self._answered.update(part if type(part) is tuple else [part])
            if isinstance(value, Fault):
                findings += value.findings
            elif isinstance(value, NotApplicable):
                self._unjudged[self._describe(part)] = str(value)
            elif isinstance(value, Unmeasured):
                if self._spec.has_limit:
                    findings += self._cannot_judge(None if alike else part, value.reason)
            elif (number := _as_number(value)) is None:
                findings += self._cannot_judge(part, f"{value!r:.60} is not a finite number")
            else:
                reading = value if isinstance(value, Reading) else Reading(number)
                measured.append(_Value(part, replace(reading, value=number), what or self.key))
        return measured, findings

    def _raise(self, findings: list[Finding]) -> None:
        if findings:
            self._findings += findings
            raise Fault.of(findings)

    def _describe(self, part: object) -> str:
        if part is None:
            return self._host
        if isinstance(part, tuple) and len(part) == 2:
            ends = (self._describe(end).removeprefix(f"{self._host} ") for end in part)
            return f"{self._host} path from {' to '.join(ends)}"
        return str(part) if hasattr(part, "host") else f"{self._host} {part}"

    def _cannot_judge(self, part: object, problem: str) -> list[Finding]:
        name = self._describe(part)
        message = f"{name}: {self.name} could not be judged: {problem}"
        return CannotJudge(message, signature=f"{self.name}.unmeasured", parts=[name]).findings

    def _miss(self, value: _Value, peers: list[float]) -> limits.Miss | None:
        limit = self.limit.lowered_to(value.reading.floor)
        own = value.reading.value
        return limits.judge(own, peers, limit, self.unit, value.what, self.slow_below)

    def _measurement(
        self, part: object, value: float, held: bool | None, floor: float | None = None
    ) -> Measurement:
        judged = (self.limit.lowered_to(floor), held) if self._spec.has_limit else (None, None)
        return Measurement(self.name, self._describe(part), value, self.unit, *judged)

    def _judge(self, value: _Value, peers: list[float]) -> tuple[Measurement, list[Finding]]:
        miss = self._miss(value, peers)
        held = miss is None if limits.can_judge(self.limit, peers) else None
        measurement = self._measurement(value.part, value.reading.value, held, value.reading.floor)
        if not miss and value.reading.value and self.limit.max is not None:
            part = self._describe(value.part)
            self.note(*(f"tolerated: {part}: {each.message}" for each in value.reading.findings))
        return measurement, self._missed(value.part, value.reading, miss) if miss else []

    def _missed(self, part: object, reading: Reading, miss: limits.Miss) -> list[Finding]:
        name = self._describe(part)
        signature = f"{self.name}.below_peers" if miss.against_peers else self.name
        plain = Finding("fail", signature, reading.explanation or miss.sentence)
        findings, advice = [], _SLOW if self.unit == "TFLOP/s" else _PROVISIONAL
        advice = advice if miss.provisional else _SHARED * miss.is_shared
        for finding in reading.findings or [plain]:
            message = f"{name}: {finding.message}" + f"; {advice}" * bool(advice)
            condemns_nothing = bool(advice) or self._spec.on_miss == "error"
            severity = "error" if condemns_nothing else finding.severity
            findings.append(Finding(severity, finding.signature, message, [name]))
            self._on_fault(findings[-1])
        return findings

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

    @property
    def servers_seen(self) -> set[str]:
        return {part.host for part in self._seen if isinstance(part, Gpu)}

    def proven(self, taking_part: Collection[str], findings: list[Finding]) -> list[str]:
        """The servers that gave a value or, if the value was of them all, that took part."""
        hosts = set(taking_part)
        blamed = [finding.servers_among(hosts) for finding in findings if finding.parts]
        named = {getattr(part, "host", None) for part in self._answered} - {None}
        any_is_shared = any(finding.parts[:1] in ([], [self._host]) for finding in findings)
        if any_is_shared:
            return []
        is_of_all = None in self._answered or (self._answered and not named)
        shared_parts = (p for f in findings for p in f.parts if p.startswith(f"{self._host} "))
        if is_of_all and not any(shared_parts):
            named = set(hosts)
        faulty = {host for each in blamed for host in each}
        return [host for host in taking_part if host in named and host not in faulty]

    def not_judged(self) -> tuple[bool, str]:
        """Whether nothing at all was judged, and why some or all of it was not."""
        reason = "; ".join(dict.fromkeys(self._unjudged.values()))
        if self._spec.has_limit and 0 < len(self._unjudged) < len(self._seen):
            listed, more = list(self._unjudged)[:_MOST_NAMED], len(self._unjudged) - _MOST_NAMED
            reason = f"for {', '.join(listed)}{f' and {more:,} more' * (more > 0)}: {reason}"
        return all(measurement.held is None for measurement in self.measurements), reason


def _peers(value: _Value, among: list[_Value]) -> list[float]:
    def kind(each: _Value) -> object:
        return each.what, getattr(each.part, "model", None), each.reading.floor

    by_part = {
        other.part: other.reading.value
        for other in among
        if other.part != value.part and kind(other) == kind(value)
    }
    return list(by_part.values())
