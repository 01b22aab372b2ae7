"""What one gate has to say of one link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_burnin.results.common_cause import is_all
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Part
from pytest_burnin.spec.cabling import Plug


@dataclass(frozen=True)
class Claim:
    link: str  # its name in the table of links; empty if it is about no one link
    host: str | None  # the server that is not proven unless this holds
    value: float
    findings: tuple[Finding, ...] = ()  # their messages follow the name of the part
    shared: str | None = None  # what they blame, in place of the link

    @property
    def part(self) -> Part | str:
        if self.host and not self.shared:
            return Part(self.host, self.link.removeprefix(f"{self.host} "))
        return self.shared or self.link


def counting(
    link: str, host: str | None, findings: Sequence[Finding], shared: str | None = None
) -> Claim:
    failures = sum(finding.severity == "fail" for finding in findings)
    return Claim(link, host, failures, tuple(findings), shared)


def doubt(
    link: str, host: str | None, signature: str, why: str, shared: str | None = None
) -> Claim:
    return counting(link, host, [Finding("error", signature, why)], shared)


def port_name(host: str, rail: str) -> str:
    return f"{host} port {rail}"


def link_name(a: Plug, b: Plug) -> str:
    return "link {} to {}".format(*sorted((a.key, b.key)))


def shared_if_alike(claims: list[Claim], part: str, least: int = 2) -> list[Claim]:
    """What is wrong in the same way on every server is not the fault of any."""
    alike = sum(claim.findings == claims[0].findings for claim in claims)
    if not is_all(alike, len(claims), least) or claims[0].shared:
        return claims
    opening = f"on all {len(claims):,} servers, "
    findings = tuple(replace(f, message=opening + f.message) for f in claims[0].findings)
    return [replace(claim, findings=findings, shared=part) for claim in claims]
