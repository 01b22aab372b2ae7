"""Judges stored measurements by amended gates, in both directions.

Only a miss of a limit can be lifted. A crash, a hang or a lost GPU is no measurement, and stays.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from pytest_burnin.diagnosis.measurements import limits
from pytest_burnin.diagnosis.measurements.fleet_stats import UNCOMPARED
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.report import Report, load
from pytest_burnin.ledger.state import RunRecord
from pytest_burnin.loads import shipped_loads
from pytest_burnin.results.faults import Finding, Severity
from pytest_burnin.results.records import EXTREME_PAIRS, OWN_FLOOR, Gap, Measurement, Result
from pytest_burnin.results.run import outcome_of
from pytest_burnin.results.shipped import FLEET_SPEED
from pytest_burnin.spec.layer import LEVELS, Length, Level
from pytest_burnin.spec.profile import GateSpec, Profile

COMPARED_LATER = "it is compared with the stored results"

_UNMEASURED = "it was not measured before the amendment"


def as_judged_now(
    ledger: Ledger, report: int, gates: Container[str | None] | None = None
) -> Report:
    campaign = ledger.campaign
    run = campaign.runs[campaign.reports[report].run]
    return by_current_gates(campaign, run, load(ledger, report, gates))


def by_current_gates(campaign: Campaign, run: RunRecord, report: Report) -> Report:
    """The gates may have been amended since the run began."""
    return rejudged(
        report, run.level, campaign.length, campaign.profile_of(run.gates), campaign.profile
    )


def rejudged(report: Report, level: Level, length: Length, old: Profile, new: Profile) -> Report:
    if old is new:
        return report
    names = [name for name, gate in (old.gates | new.gates).items() if gate.level == level]
    changed = {name for name in names if _terms(old.gates.get(name)) != _terms(new.gates.get(name))}
    gaps = [gap for gap in report.gaps if gap.what not in changed or gap.kind == "left_out"]
    for name in (name for name in names if name in changed):
        before, now = old.gates.get(name), new.gates.get(name)
        if not now or now.waived:
            gaps = [gap for gap in gaps if gap.what != name]
            gaps += [Gap("waived", name, now.waived)] if now and now.waived else []
        elif not before or before.waived or before.unit != now.unit:
            gaps.append(Gap("left_out", name, _UNMEASURED))
    gaps += [Gap("left_out", what, _UNMEASURED) for what in _other_work(level, length, old, new)]

    kinds = old.firmware.keys() | new.firmware.keys()
    repinned = {
        f"firmware.mismatch.{k}" for k in kinds if old.firmware.get(k) != new.firmware.get(k)
    }
    results = []
    for result in report.results:
        if (left := [f for f in result.findings if f.signature not in repinned]) != result.findings:
            outcome = outcome_of(left) if left else "skipped"
            result = replace(result, findings=left, outcome=outcome, reason=_UNMEASURED)
        gate = result.test.gate or ""
        if gate == FLEET_SPEED and old.healthy_figures != new.healthy_figures:
            result = _against_other_figures(result)
        if gate in changed and gate in old.gates:
            slow = limits.slow_below(new, gate, _sustained(report, gate))
            result = _judge(result, old.gates[gate], new.gates.get(gate), report, slow)
        elif level == "l10" and gate.removeprefix("fleet.") in changed and _was_skipped(result):
            # Every part had missed the gate that it compares.
            result = replace(result, outcome="not_applicable", reason=COMPARED_LATER)
        results.append(result)
    return replace(report, gaps=gaps, results=results)


def _sustained(report: Report, gate: str) -> list[float]:
    name = limits.sustained_gate(gate)
    return [m.value for result in report.results for m in result.measurements if m.name == name]


def _against_other_figures(result: Result) -> Result:
    if not result.measurements:
        return result
    unjudged = replace(result, findings=[], measurements=[])
    return replace(unjudged, outcome="not_applicable", reason=COMPARED_LATER)


def _was_skipped(result: Result) -> bool:
    return result.outcome == "skipped" and not result.unfinished and UNCOMPARED not in result.reason


def _terms(gate: GateSpec | None) -> object:
    return gate and (gate.level, gate.unit, gate.limit, gate.on_miss, gate.waived)


def _other_work(level: Level, length: Length, old: Profile, new: Profile) -> Iterator[str]:
    """What no stored measurement can answer for."""
    if old.device != new.device:
        yield "device"
    if any(not set(old.firmware.get(k, "?")) <= set(pins) for k, pins in new.firmware.items()):
        yield "firmware"
    if old.network != new.network and level != LEVELS[0]:
        yield "network"
    had = {check.id for check in old.checks.get(level, ())}
    yield from (str(check.id) for check in new.checks.get(level, ()) if check.id not in had)
    settings = (each for its in shipped_loads() if its.level == level for each in its.settings)
    for key, _, _, kind, sets in settings:
        before, now = (getattr(each.lengths[length], key) for each in (old, new))
        is_more = now > before or (now <= 1 < before and kind == "size")
        if is_more and sets != "pace" and key in old.lengths[length].model_fields_set:
            yield f"lengths.{length}.{key}"


def _judge(
    result: Result, old: GateSpec, new: GateSpec | None, report: Report, slow: float | None
) -> Result:
    own = [each for each in result.measurements if each.name == result.test.gate]
    missed = {each.part for each in own if each.held is False}
    of_misses = _findings_of_misses(result, missed)
    if not new or new.waived:
        return _waived(result, of_misses, new.waived if new and new.waived else "it was removed")
    if old.waived or result.outcome == "skipped" or old.unit != new.unit:
        return result
    if new.has_limit and not old.has_limit and not _covers(own, result, report):
        return replace(result, outcome="skipped", reason=_UNMEASURED, servers=[])

    judged: dict[int, Measurement] = {}
    misses: dict[str, Finding] = {}
    were_firm: set[str] = set()
    models = {device.part: device.model for device in report.devices}
    compares = (old.below_peers, new.below_peers) != (None, None)
    of_floors = f"{result.test.gate}.{OWN_FLOOR}"
    floors = {m.part: m.value for m in result.measurements if m.name == of_floors}
    kinds = {m.part: (models.get(m.part), floors.get(m.part)) for m in own}
    for each in own:
        alike = (m for m in own if m.part != each.part and kinds[m.part] == kinds[each.part])
        was, now = (gate.limit.lowered_to(floors.get(each.part)) for gate in (old, new))
        peers = [m.value for m in alike] if compares else []
        had_peers = peers if new.below_peers is not None else []
        miss = limits.judge(each.value, had_peers, now, each.unit, each.name, slow)
        held = miss is None if limits.can_judge(new.limit, had_peers) else None
        judged[id(each)] = replace(each, held=held)
        if miss:
            severity: Severity = "fail" if _is_firm(miss, new) else "error"
            signature = each.name + ".below_peers" * miss.against_peers
            said = f"{each.part}: {miss.sentence}, as amended"
            if severity == "fail" or each.part not in misses:
                misses[each.part] = Finding(severity, signature, said, [each.part])
            if _is_firm(limits.judge(each.value, peers, was, each.unit, each.name), old):
                were_firm.add(each.part)

    def still_holds(finding: Finding) -> bool:
        """A finding keeps its own words while its part misses the gate as gravely as it did.

        An error under a firm limit, such as a version that could not be read, stays an error.
        """
        if finding not in of_misses:
            return True
        miss = misses.get(part := finding.parts[0])
        is_an_error = finding.severity == "error" and part in were_firm
        return bool(miss and (miss.severity == finding.severity or is_an_error))

    findings = list(filter(still_holds, result.findings))
    told = {finding.parts[0] for finding in findings if finding in of_misses}
    findings += [finding for part, finding in misses.items() if part not in told]
    if not findings and _a_pair_misses(result, own, new):  # only a run can say whose fault it is
        unmeasured = replace(result, outcome="skipped", reason=_UNMEASURED, servers=[])
        return result if result.findings else unmeasured
    measurements = [judged.get(id(each), each) for each in result.measurements]
    result = _with(replace(result, measurements=measurements), findings, missed, report)
    if not findings and own:
        was_judged = any(each.held is not None for each in judged.values())
        reason = result.reason if old.has_limit else ""
        result.outcome, result.reason = (
            ("pass", reason) if was_judged else ("not_applicable", "no limit")
        )
    return result


def _a_pair_misses(result: Result, own: list[Measurement], gate: GateSpec) -> bool:
    names = {f"{result.test.gate}.{name}" for name in EXTREME_PAIRS}
    typical = [each.value for each in own] if gate.below_peers is not None else []
    extremes = (each for each in result.measurements if each.name in names)
    return any(limits.judge(m.value, typical, gate.limit, m.unit, m.name) for m in extremes)


def _is_firm(miss: limits.Miss | None, gate: GateSpec) -> bool:
    return bool(miss and not (miss.provisional or miss.is_shared) and gate.on_miss != "error")


def _findings_of_misses(result: Result, missed: set[str]) -> list[Finding]:
    """Where a part's miss has the gate's own signature, whatever else befell it is no miss."""
    plain = (result.test.gate, f"{result.test.gate}.below_peers")
    found = [f for f in result.findings if len(f.parts) == 1 and f.parts[0] in missed]
    plainly = {finding.parts[0] for finding in found if finding.signature in plain}
    return [f for f in found if f.signature in plain or f.parts[0] not in plainly]


def _covers(own: list[Measurement], result: Result, report: Report) -> bool:
    """A gate with no limit keeps quiet about the parts that it could not measure."""
    if not own:
        return "no limit" not in result.reason
    parts, devices = {each.part for each in own}, {device.part for device in report.devices}
    hosts = {part.partition(" ")[0] for part in parts} & set(report.members)
    return (not parts & devices or devices <= parts) and hosts in (set(), set(report.members))


def _waived(result: Result, of_misses: list[Finding], why: str) -> Result:
    failures = [f for f in result.findings if f.severity == "fail" and f not in of_misses]
    unjudged = [replace(each, held=None) for each in result.measurements]
    if failures:
        return replace(result, findings=failures, measurements=unjudged)
    waived = replace(result, findings=[], measurements=unjudged, unfinished=False)
    return replace(waived, outcome="waived", reason=why, servers=[])


def _with(result: Result, findings: list[Finding], missed: set[str], report: Report) -> Result:
    """In a rack or cluster, a server is proven if the only thing against it has been lifted."""
    proven = set(result.servers)
    if report.members:
        hosts = {part.partition(" ")[0] for part in missed}
        is_shared = any(not finding.servers_among(report.members) for finding in findings)
        was_shared = report.target in hosts
        proven |= set(report.members) if was_shared and not findings else hosts
        proven -= {host for finding in findings for host in finding.servers_among(report.members)}
        proven = set() if is_shared and not was_shared else proven
    servers = [host for host in report.servers if host in proven]
    outcome = outcome_of(findings) if findings else result.outcome
    return replace(result, findings=findings, outcome=outcome, servers=servers)
