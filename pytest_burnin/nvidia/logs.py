"""The driver's kernel messages, Fabric Manager's log, and the frame of a bug report."""

from __future__ import annotations

import re
from typing import Any

from pytest_burnin.formats.parser import Parser, compiled
from pytest_burnin.formats.pci import PCI_SLOT

# The driver's kernel messages, by kind of event. The first that matches names it.
DRIVER_EVENTS = {
    "xid_cut_short": r"Xid \((PCI:)?[0-9a-f]{4}:",
    "gpu_lost": r"fallen off the bus",
    "gpu_not_initialised": r"RmInitAdapter failed|rm_init_adapter failed|NVRM: BAR\d is 0M"
    r"|NVIDIA probe routine (failed|was not called)|NVRM: No NVIDIA (GPU found|devices probed)"
    r"|Cannot initialize GSP firmware|NVRM: installed in this .{0,20}?system is not supported"
    r"|have the necessary power cables",
    "gpu_needs_reset": r"NV_ERR_RESET_REQUIRED|GPU marked for reset"
    r"|GPU (likely needs|is likely in a bad state and may need) to be reset",
    "gpu_unreachable": r"NV_ERR_GPU_IS_LOST",
    "nvlink_not_up": r"postRxDetLinkMask failed|Failed to update Rx Detect Link mask"
    r"|NV_ERR_NVLINK_FABRIC_FAILURE",
    "driver_mismatch": r"NVRM: API mismatch|nvidia-nvswitch: Version mismatch",
}
DRIVER_CUES = ("NVRM", "Xid (", "fallen off", "nvswitch: Version")
XID_PREFIX = "NVRM: Xid"
XID = re.compile(
    rf"\b(?P<kind>S?Xid) \((PCI:)?{PCI_SLOT}[^)]{{0,40}}\): {{0,3}}(?P<code>\d{{1,6}})\b", re.ASCII
)
GPU_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: (\w{1,40})")
GPU_AT = re.compile(rf"NVRM: (GPU at (PCI:)?|The NVIDIA GPU ){PCI_SLOT}")

_STAMP = r"\[\w{3} [ \d]\d \d{4} \d\d:\d\d:\d\d\] "
_SWITCH = r"(?:.{0,40}? on (?P<noun>NVSwitch) pci bus id (?:0000)?(?P<address>\w{4}:\w\w:\w\w))?"


class FabricManagerLog(Parser):
    kind = "fabric-manager"
    cues = ("] [tid ", "detected NVSwitch", "nv-fabricmanager[")
    own_line = re.compile(rf"{_STAMP}\[\w{{1,9}}\] \[tid ")
    troubles = compiled(
        {
            # 20034 is a link that went down, as it does when the GPU at its far end is lost.
            "sxid.fatal": rf"detected NVSwitch fatal error (?!20034)\d{{1,6}}{_SWITCH}",
            "sxid.error": rf"detected NVSwitch (non-)?fatal error \d{{1,6}}{_SWITCH}",
            "fabric.manager_error": rf"{_STAMP}\[(ERROR|CRITICAL|FATAL)\] \[tid "
            r"|nv-fabricmanager\[\d{1,9}\]: .{0,200}?\b(failed|aborting|error)\b",
            "fabric.manager_warning": rf"{_STAMP}\[WARN(ING)?\] \[tid ",
        }
    )

    def feed(self, line: str) -> None:
        if any(cue in line for cue in self.cues) and not self.complains(line):
            self.recognised |= bool(FabricManagerLog.own_line.search(line))

    def facts(self) -> dict[str, Any]:
        return {"switches_with_errors": sorted({part for _, part in self.complaints if part})}


class BugReport(Parser):
    """Its sections are other tools' output, which their own parsers read."""

    kind = "nvidia-bug-report"
    cues = ("Start of NVIDIA bug report", "End of NVIDIA bug report")

    def __init__(self) -> None:
        super().__init__()
        self._unended = 0

    @property
    def complete(self) -> bool:
        return not self._unended

    def feed(self, line: str) -> None:
        start, end = (cue in line for cue in self.cues)
        self.recognised |= start or end
        self._unended += start - end

    def facts(self) -> dict[str, Any]:
        return {"complete": self.complete}
