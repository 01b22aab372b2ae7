"""The findings and notes drawn from one tool's output, and what its own complaints mean."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_burnin.formats.parser import Parser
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


# By the signatures of `Parser.troubles`: severity (None for a note), and meaning.
_MEANINGS: dict[str, tuple[Severity | None, str]] = {
    "gpu.lost": ("fail", "nvidia-smi has lost it; reseat it and reboot"),
    "gpu.inforom": ("fail", "its InfoROM is corrupt"),
    "gpu.unreadable": ("error", "nvidia-smi cannot open a GPU"),
    "gpu.not_initialised": ("error", "nvidia-smi cannot reach the driver"),
    "gpu.none": ("error", "nvidia-smi lists no GPU"),
    "gpu_burn.not_run": ("error", "a worker could not be set up"),
    "gpu_burn.broke": ("error", "a worker met an error"),
    "nccl.remark": (None, "NCCL warned of something that stops no job"),
    "nccl.port": ("error", "a port or queue failed during the job"),
    "nccl.transfer": ("error", "a transfer failed, at either end or between them"),
    "nccl.warning": ("error", "NCCL warned"),
    "nccl.died": ("error", "the job died in NCCL"),
    "nvbandwidth.wrong": (
        "error",
        "a copy arrived wrong; unless the IOMMU or ACS is on, suspect the GPUs and their link",
    ),
    "nvbandwidth.died": ("error", "the run died"),
    "sxid.fatal": ("fail", "a fatal error. Next: reboot, and test again"),
    "sxid.error": ("error", "an error that may not be its own fault. Next: test again"),
    "fabric.manager_error": ("error", "Fabric Manager reported an error"),
    "fabric.manager_warning": ("error", "Fabric Manager warned"),
}


def diagnose_complaints(output: Parser) -> Diagnosis:
    diagnosis = Diagnosis()
    for (signature, part), line in output.complaints.items():
        severity, meaning = _MEANINGS[signature]
        message = f"{meaning} [logged: {line}]"
        if severity:
            diagnosis.add(severity, signature, message, part)
        else:
            diagnosis.notes.append(message)
    return diagnosis
