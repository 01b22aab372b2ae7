"""What one gate has to say of one link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_burnin.results.common_cause import is_all
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.parts import Part
from pytest_burnin.spec.cabling import Plug

NO_LINK = Part("")  # of a result that is about no one link


@dataclass(frozen=True)
class Claim:
    link: Part  # its label names it in the table of links
    host: str | None  # the server that is not proven unless this holds
    value: float
    findings: tuple[Finding, ...] = ()  # their messages follow the name of the part
    shared: Part | None = None  # what they blame, in place of the link

    @property
    def part(self) -> Part:
        """It has no host if the rack or cluster shares it."""
        return self.shared or self.link


def counting(
    link: Part, host: str | None, findings: Sequence[Finding], shared: Part | None = None
) -> Claim:
    failures = sum(finding.severity == "fail" for finding in findings)
    return Claim(link, host, failures, tuple(findings), shared)


def doubt(
    link: Part, host: str | None, signature: str, why: str, shared: Part | None = None
) -> Claim:
    return counting(link, host, [Finding("error", signature, why)], shared)


def port_of(host: str, rail: str) -> Part:
    return Part.at(host, "port", rail)


def link_between(a: Plug, b: Plug) -> Part:
    return Part("", "link", "link", of=tuple(port_of(*end) for end in sorted((a.key, b.key))))


def shared_if_alike(claims: list[Claim], part: Part, least: int = 2) -> list[Claim]:
    """What is wrong in the same way on every server is not the fault of any."""
    alike = sum(claim.findings == claims[0].findings for claim in claims)
    if not is_all(alike, len(claims), least) or claims[0].shared:
        return claims
    opening = f"on all {len(claims):,} servers, "
    findings = tuple(replace(f, message=opening + f.message) for f in claims[0].findings)
    return [replace(claim, findings=findings, shared=part) for claim in claims]
