"""What a tool's own lines of complaint mean."""

from __future__ import annotations

from pytest_burnin.diagnosis.logs.outcome import Diagnosis
from pytest_burnin.formats.parser import Parser
from pytest_burnin.results.faults import Severity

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
