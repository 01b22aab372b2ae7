"""The three ways in which a check ends without passing."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pytest_burnin.results.parts import Part

Severity = Literal["fail", "error"]

LEAK = "rack.leak"  # the one failure that keeps a whole rack from any load

_LABEL = "{}: "


@dataclass(frozen=True, init=False)
class Finding:
    """One thing that went wrong, as a sentence, with the parts that it concerns."""

    severity: Severity
    signature: str
    message: str
    parts: list[Part]
    fru: str = ""  # the PSU or fan to swap, as the BMC names it

    def __init__(
        self,
        severity: Severity,
        signature: str,
        message: str,
        parts: Sequence[Part | str] = (),
        fru: str = "",
    ) -> None:
        """A host's name stands for the whole server."""
        parts = [parts] if parts and isinstance(parts, str) else parts  # not its letters
        said = {"severity": severity, "signature": signature, "message": message, "fru": fru}
        vars(self).update(said, parts=list(map(Part.read, parts)))

    def about(self, part: Part) -> Finding:
        """The same finding, blaming that part and opening with its label."""
        return replace(self, message=_LABEL.format(part) + self.message, parts=[part])

    def servers_among(self, hosts: Container[str]) -> list[str]:
        """The servers among `hosts` that this finding blames."""
        return [host for host in dict.fromkeys(part.host for part in self.parts) if host in hosts]


def without_label(message: str, part: Part | str) -> str:
    """Undoes `Finding.about`, for a page that has already named the part."""
    return message.removeprefix(_LABEL.format(part))


class Fault(Exception):
    """Base of `HardwareFault` and `CannotJudge`."""

    severity: ClassVar[Severity]
    default_signature: ClassVar[str]

    def __init__(
        self, message: str, *, signature: str | None = None, parts: Sequence[Part | str] = ()
    ) -> None:
        super().__init__(message)
        signature = signature or self.default_signature
        self.findings = [Finding(self.severity, signature, message, parts)]
        self.finished: dict[str, Any] = {}  # the stages that a workload finished before it

    @staticmethod
    def of(findings: Sequence[Finding]) -> Fault:
        """One exception for several findings. A failure among them outranks the errors."""
        failed = any(finding.severity == "fail" for finding in findings)
        kind = HardwareFault if failed else CannotJudge
        fault = kind("\n".join(finding.message for finding in findings))
        fault.findings = list(findings)
        return fault


class HardwareFault(Fault):
    """The hardware missed a gate, hung or died. The verdict is `fail`."""

    severity = "fail"
    default_signature = "hardware.fault"


class CannotJudge(Fault):
    """Something other than the hardware stood in the way. The verdict is `error`."""

    severity = "error"
    default_signature = "check.cannot_judge"


class NotApplicable(Exception):
    """The frozen profile gives this gate nothing to test. It is listed, and blocks no pass."""


class TooFewServers(Exception):
    """Losses or a selection left a rack or cluster too small for this gate. It is no pass."""
