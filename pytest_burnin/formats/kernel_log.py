"""Hardware events in a kernel log: dmesg in any of its forms, the journal, syslog or /dev/kmsg."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pytest_burnin.formats.parser import MOST_KEPT, Parser, excerpt
from pytest_burnin.formats.pci import pci_address

_KERNEL_LINE = re.compile(
    r"\[ {0,9}\+?\d{1,9}\.\d{6}( <[ \d.]{1,16}>)?\] "  # dmesg, also with -d or -e
    r"|\[\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\] (?!\[\w{0,20}:?(error|notice|warn))"  # -T
    r"|^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{6}[-+]"  # --time-format iso
    r"|^\d{1,4},\d{1,20},\d{1,20},[-c+][;,]"  # /dev/kmsg
    r"|\d:\d\d\S{0,20} \S{1,80} kernel: "  # syslog and the journal
    r'|^kern  :|"_TRANSPORT" ?: ?"kernel"|NVRM: |Linux version \d'
)
_ADDRESS = r"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_XID = re.compile(
    rf"\b(?P<kind>S?Xid) \((PCI:)?{_ADDRESS}[^)]{{0,40}}\): {{0,3}}(?P<code>\d{{1,6}})\b", re.ASCII
)
_PCI_FUNCTION = re.compile(rf"{_ADDRESS}\.\d")
_DRIVE = re.compile(r"error, dev (\w{1,30})")
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: (\w{1,40})")
_GPU_AT = re.compile(rf"NVRM: (GPU at (PCI:)?|The NVIDIA GPU ){_ADDRESS}")
# The first that matches names the event.
_OTHER_EVENTS = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "xid_cut_short": r"Xid \((PCI:)?[0-9a-f]{4}:",
        "log_unreadable": r"read kernel buffer failed",
        "gpu_lost": r"fallen off the bus",
        "gpu_not_initialised": r"RmInitAdapter failed|rm_init_adapter failed"
        r"|NVIDIA probe routine failed|NVRM: BAR\d is 0M|NVIDIA-SMI has failed",
        "memory_uncorrected": r"Uncorrected hardware memory error|EDAC .{0,80}?\bUE\b"
        r"|Memory failure: 0x",
        "memory_corrected": r"EDAC .{0,80}?\bCE\b",
        "pcie_uncorrected": r"(PCIe Bus Error: severity=|AER: (Multiple )?)Uncorrect"
        r"|DPC: containment event|AER: device recovery failed"
        r"|\.\d: (AER: )?aer_uncor_severity",
        "pcie_corrected": r"PCIe Bus Error: severity=Correct",
        # Bit 61 of a bank's status says that the error was not corrected.
        "machine_check": r"Hardware Error\]: .{0,80}?(Machine Check Exception|Uncorrected"
        r"|System Fatal|\|UE\||severity: (fatal|recov)|Bank \d{1,3}: [2367abef][0-9a-f]{15})",
        # A status that ends in 0x80 to 0xff is a memory controller's.
        "processor_error": r"Hardware Error\]: .{0,80}?(section_type: .{0,20}?processor"
        r"|Bank \d{1,3}: [0-9a-f]{12}(?![01]0[89a-f])[0-9a-f]{4}|cache level: L[12])",
        "firmware_report": r"\}\[Hardware Error\]",
        "hardware_error": r"\[Hardware Error\]",
        "nic_overheated": r"mlx\d_core .{0,120}?High [Tt]emperature",
        "nic_unhealthy": r"mlx\d_core .{0,120}?(health compromised|health recovery failed"
        r"|Fatal error \d)",
        "drive_lost": r"nvme.{0,20}?controller is down",
        "drive_error": r"critical medium error, dev (nvme|sd)",
        "drive_timeout": r"nvme.{0,80}?timeout, reset controller",
        "slot_emptied": r"pciehp.{0,60}?: (Link Down|Card not present)",
        "processor_overheated": r"(Core|Package) temperature (is )?above threshold",
        "kernel_panic": r"Kernel panic - not syncing|(soft|hard) (lockup|LOCKUP) (- CPU|on cpu)",
    }.items()
}


@dataclass
class KernelEvent:
    """All the lines of one kind, code and device."""

    kind: str  # "xid", "sxid", or a key of `_OTHER_EVENTS`
    code: int | None
    address: str | None  # as sysfs writes it; a port's has a function, and a drive's is its name
    first_line: str
    lines: int = 0
    fatal: bool = False  # the driver's own word
    consequence: bool = True  # every line says that an earlier Xid caused it

    @property
    def key(self) -> tuple[object, ...]:
        return self.kind, self.code, self.address


class KernelLog(Parser):
    kind = "kernel-log"
    cues = (
        "NVRM",
        "Xid (",
        "NVIDIA-SMI has",
        "read kernel buffer",
        "fallen off",
        "Hardware Error",
        "Uncorrect",
        "Memory failure",
        "EDAC ",
        "PCIe Bus Error",
        "containment event",
        "aer_uncor",
        "recovery failed",
        "mlx4_core",
        "mlx5_core",
        "controller is down",
        "medium error",
        "reset controller",
        "pciehp",
        "above threshold",
        "Kernel panic",
        "lockup",
        "LOCKUP",
    )
    _CUE = re.compile("|".join(map(re.escape, cues)))

    def __init__(self, known: Iterable[KernelEvent] = ()) -> None:
        super().__init__()
        self.serials: dict[str, str] = {}  # by address
        self.overflowed = False
        self._events = {event.key: event for event in known}
        self._gpu_spoken_of: str | None = None  # the driver writes some events over several lines

    @property
    def events(self) -> list[KernelEvent]:
        """In the order in which they first appear."""
        return list(self._events.values())

    def wants(self, block: str) -> bool:
        return not self.recognised or any(cue in block for cue in self.cues)

    def feed(self, line: str) -> None:
        if not self.recognised and _KERNEL_LINE.search(line):
            self.recognised = True
        if not self._CUE.search(line):
            return
        if match := _GPU_AT.search(line):
            self._gpu_spoken_of = pci_address(match["address"])
        elif (match := _SERIAL.search(line)) and len(self.serials) < MOST_KEPT:
            self.serials[self._gpu_spoken_of or ""] = match[1]

        xids = list(_XID.finditer(line))
        for match in xids:
            text = line[match.start() : match.start() + 1000]
            self._add(match["kind"].lower(), int(match["code"]), match["address"], text)
        if xids:
            return
        if kind := next((k for k, pattern in _OTHER_EVENTS.items() if pattern.search(line)), None):
            address = self._gpu_spoken_of if kind == "gpu_lost" else None
            if match := _PCI_FUNCTION.search(line):
                # Root ports can differ in their function alone.
                address = match[0] if kind.startswith(("pcie_", "slot_")) else match["address"]
            if kind == "drive_error" and (match := _DRIVE.search(line)):
                address = match[1]
            self._add(kind, None, address, line)

    def _add(self, kind: str, code: int | None, address: str | None, line: str) -> None:
        self.recognised = True
        address = pci_address(address) if address and ":" in address else address
        key = (kind, code, address)
        if key not in self._events:
            if len(self._events) >= MOST_KEPT:
                self.overflowed = True
                return
            self._events[key] = KernelEvent(kind, code, address, excerpt(line))
        event = self._events[key]
        event.lines += 1
        event.fatal |= " Fatal" in line  # the others are "Non-fatal" and "Nonfatal"
        event.consequence &= "caused by previous Xid" in line

    def facts(self) -> dict[str, Any]:
        def codes(kind: str) -> list[int]:
            return sorted({event.code or 0 for event in self.events if event.kind == kind})

        return {"xids": codes("xid"), "sxids": codes("sxid")}
