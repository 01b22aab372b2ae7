"""Judges the links' results by a gate, and puts its verdicts in the table of links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pytest_burnin.checks.network.link_checks import LinkSurvey
from pytest_burnin.checks.network.link_counters import LinkCounters
from pytest_burnin.checks.network.link_result import NO_LINK, Claim, Status
from pytest_burnin.gates.gate import Gate
from pytest_burnin.results.faults import Fault, Finding, NotApplicable
from pytest_burnin.results.records import Part, Reading
from pytest_burnin.targets.group.fixtures import Group

_SOUND = Part("", "links between switches")
_CLOSING = ("links.port_errors", "links.switch_errors", "links.error_rate", "links.switch_traffic")
_MOST_SHARED_PARTS = 64  # the rest are one finding of each kind; the table has them all
# A server with one of these would slow or hang the collectives.
_UNFIT = ("port.down", "port.missing", "port.rate", "port.inactive", "links.throughput")


Links = LinkSurvey | LinkCounters


def check_links(links: Links, gate: Gate, claims: Sequence[Claim]) -> None:
    """A sound server has one value, its worst port's. A port that is not sound has its own."""
    blamed = _by_part(claims)
    values = _values(links.group, gate, claims, blamed)
    gate.note(*links.notes)
    links.notes.clear()
    findings: list[Finding] = []
    try:
        gate.check(values)
    except Fault as fault:
        findings = fault.findings
        raise
    finally:
        _mark(links, gate.key, claims, blamed, findings)
        if isinstance(links, LinkSurvey):
            _exclude_the_unfit(links.group, findings)
        links.record.save()


@contextmanager
def listing_links(links: Links, gate: Gate) -> Iterator[None]:
    """Attaches the table of links whatever the outcome, unless a closing gate is still to come."""
    try:
        yield
    finally:
        later = _CLOSING[_CLOSING.index(gate.name) + 1 :] if gate.name in _CLOSING else ()
        if all(links.group.profile.gates[name].waived for name in later):
            links.group.evidence.table("links.csv", links.record.table.rows())
            if gate.name in _CLOSING:
                gate.note(
                    f"{links.record.table.counts()}; links.csv, in this gate's evidence, lists them"
                )


def _name(group: Group, part: Part) -> Part:
    return part if part.host else part.placed_in(group.name)


def _values(
    group: Group, gate: Gate, claims: Sequence[Claim], blamed: dict[Part, list[Claim]]
) -> dict[object, Any]:
    worst: Callable[[list[float]], float] = min if gate.limit.max is None else max
    # A gate takes any one value as proof of a server, so one that is in doubt gives none.
    doubted = {claim.host for claim in claims if claim.findings and claim.host}
    sound = defaultdict(list)
    for claim in claims:
        if not claim.findings and claim.host not in doubted:
            sound[group[claim.host] if claim.host else _SOUND].append(claim.value)
    values: dict[object, Any] = {part: worst(each) for part, each in sound.items()}
    for part, its in blamed.items():
        findings, name = _findings_of(its), _name(group, part)
        if failures := tuple(f for f in findings if f.severity == "fail"):
            missed = [c.value for c in its if any(f.severity == "fail" for f in c.findings)]
            values[part] = Reading(worst(missed), findings=failures)
        # Apart, so that a limit that tolerates failures does not tolerate these.
        if errors := [f for f in findings if f.severity == "error"]:
            values[Part("", f"{name} in doubt")] = Fault.of([f.about(name) for f in errors])
    spoken_of = {claim.host for claim in claims}
    if gate.key in ("cabling", "switch_links") and spoken_of - {None}:
        nothing = NotApplicable("nothing of this server's was there to judge")
        values |= {server: nothing for server in group if server.name not in spoken_of}
    return values


def _mark(
    links: Links,
    key: str,
    claims: Sequence[Claim],
    blamed: dict[Part, list[Claim]],
    findings: Sequence[Finding],
) -> None:
    """By what the gate reported, since a limit may be provisional or tolerant."""
    group, failed = links.group, {f.parts[0] for f in findings if f.severity == "fail"}
    reported = {f.parts[0] for f in findings}
    marks: dict[Part, tuple[Status, str]] = {
        claim.link: ("not proven", f"its server missed links.{key}")
        if claim.host and Part(claim.host) in reported
        else ("proven", "")
        for claim in claims
    }
    for part, its in blamed.items():
        for claim in its if _name(group, part) in reported else ():
            is_its_own = not claim.shared and any(f.severity == "fail" for f in claim.findings)
            why = "; ".join(finding.message for finding in claim.findings)
            if is_its_own and _name(group, part) in failed:
                marks[claim.link] = ("failed", why)
            elif marks[claim.link][0] != "failed":
                why = f"{claim.shared}: {why}" if claim.shared else why
                marks[claim.link] = ("not proven", why)
    marks.pop(NO_LINK, None)
    for link, mark in marks.items():
        links.record.table.mark(link.label, key, *mark)


def _exclude_the_unfit(group: Group, findings: Sequence[Finding]) -> None:
    unfit, hosts = defaultdict(list), {server.name for server in group}
    for finding in findings:
        if finding.signature in _UNFIT:
            for host in finding.servers_among(hosts):
                unfit[host].append(finding)
    for host, its in unfit.items():
        group.set_aside(group[host], its)


def _by_part(claims: Sequence[Claim]) -> dict[Part, list[Claim]]:
    blamed: dict[Part, list[Claim]] = defaultdict(list)
    for claim in claims:
        if claim.findings:
            blamed[claim.part].append(claim)
    if rest := [part for part in blamed if not part.host][_MOST_SHARED_PARTS:]:
        blamed[Part("", f"{len(rest):,} more links")] = [
            c for part in rest for c in blamed.pop(part)
        ]
    return blamed


def _findings_of(claims: Sequence[Claim]) -> list[Finding]:
    is_one_part = len({claim.part for claim in claims}) == 1
    findings = {
        (f.severity, f.signature, f.message if is_one_part else ""): (
            f if is_one_part else replace(f, message=f"such as {claim.part}: {f.message}")
        )
        for claim in claims
        for f in claim.findings
    }
    return list(findings.values())
