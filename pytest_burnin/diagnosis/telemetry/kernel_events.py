"""Blames parts for the events in a kernel log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.logs.outcome import Diagnosis
from pytest_burnin.formats.kernel_log import KernelEvent, KernelLog
from pytest_burnin.nvidia import xids
from pytest_burnin.results.faults import Severity

# Kind of event: severity (None for a note), signature, part, meaning.
_OTHER: dict[str, tuple[Severity | None, str, str, str]] = {
    "gpu_lost": ("fail", "gpu.lost", "GPU", "fell off the bus; reseat it and reboot"),
    "gpu_not_initialised": ("error", "gpu.not_initialised", "GPU", "the driver could not start it"),
    "gpu_needs_reset": ("error", "gpu.reset_required", "GPU", "the driver says it needs a reset"),
    "gpu_unreachable": ("error", "gpu.unreachable", "GPU", "the driver cannot reach it"),
    "nvlink_not_up": ("error", "nvlink.not_up", "GPU", "the driver could not bring up its NVLinks"),
    "driver_mismatch": ("error", "driver.mismatch", "host", "the driver's parts differ in version"),
    "gpu_uncorrected": ("fail", "gpu.uncorrected", "GPU", "uncorrected hardware error"),
    "gpu_hung": ("error", "gpu.hung", "GPU", "it faulted or was reset, maybe by an application"),
    "gpu_corrected": (None, "", "GPU", "corrected errors"),
    "iommu_fault": ("error", "setting.iommu", "PCI device", "the IOMMU blocked it; check its mode"),
    "device_silent": ("error", "pcie.inaccessible", "PCI device", "it does not answer"),
    "memory_uncorrected": ("fail", "host.memory_uncorrected", "host", "uncorrected memory error"),
    "machine_check": ("fail", "host.machine_check", "host", "uncorrected machine check"),
    "hardware_error": ("error", "host.hardware_error", "host", "a hardware error, maybe corrected"),
    "firmware_report": ("error", "host.hardware_error", "host", "firmware reported an error"),
    "firmware_corrected": (None, "host.hardware_error", "host", "errors that firmware corrected"),
    "processor_error": ("error", "host.processor_error", "host", "a corrected processor error"),
    "drive_lost": ("fail", "drive.lost", "drive", "its controller stopped answering"),
    "drive_error": ("fail", "drive.medium_error", "drive", "it could not read its own data"),
    "drive_timeout": ("error", "drive.timeout", "drive", "its controller timed out or was reset"),
    "drive_io_error": ("error", "drive.io_error", "drive", "a read or write failed"),
    "slot_emptied": ("error", "pcie.link_down", "PCI device", "a hot-plug slot lost its link"),
    "processor_overheated": ("error", "host.overheated", "host", "a processor was slowed by heat"),
    "xid_cut_short": ("error", "output.incomplete", "GPU", "an Xid whose code is cut off"),
    "log_unreadable": ("error", "output.incomplete", "host", "the kernel log could not be read"),
    "pcie_uncorrected": ("fail", "pcie.uncorrected", "PCI device", "uncorrected PCIe error"),
    "nic_overheated": ("fail", "nic.overheated", "NIC", "overheated; check its airflow"),
    "nic_unhealthy": ("fail", "nic.unhealthy", "NIC", "its firmware stopped answering"),
    "nic_timeout": ("error", "nic.timeout", "NIC", "a queue or a command timed out"),
    "nic_error": ("error", "nic.error", "NIC", "its firmware reported an error, or did not start"),
    "nic_cable": ("error", "nic.cable", "NIC", "it rejects its cable or module"),
    "nic_slot_power": (None, "", "NIC", "its slot advertises too little power, as many do"),
    "kernel_panic": ("error", "host.panic", "host", "the kernel panicked or locked up"),
    "memory_corrected": (None, "", "host", "corrected memory errors"),
    "pcie_corrected": (None, "", "PCI device", "corrected PCIe errors"),
}
# A corrected error is also announced in these vaguer words, and is judged by its rate.
_ECHOES = {
    "hardware_error": {"memory_corrected"},
    "firmware_report": {"memory_corrected", "pcie_corrected"},
    "firmware_corrected": {"memory_corrected", "pcie_corrected"},
}
_MOST_CORRECTED_BY_FIRMWARE = 10  # in a log where nothing else counts them
# The driver goes on to say these after any hardware fault, and names no GPU.
_AFTERMATH = ("gpu_needs_reset", "gpu_unreachable", "nvlink_not_up")


class Judged(NamedTuple):
    event: KernelEvent
    severity: Severity | None  # None: only worth a note
    signature: str
    noun: str  # the kind of part
    message: str


def diagnose_kernel_log(log: KernelLog) -> Diagnosis:
    diagnosis = Diagnosis()
    for event, severity, signature, noun, message in judge_events(log.events):
        part = f"{noun} {event.address}" if event.address and noun != "host" else noun
        if serial := log.serials.get(event.address or "none"):
            part += f" (serial {serial})"
        if severity:
            diagnosis.add(severity, signature, message, part)
        else:
            diagnosis.notes.append(f"{part}: {message}")
    if log.overflowed:
        diagnosis.cut_short("the log has too many different events to list")
    return diagnosis


def judge_events(events: Sequence[KernelEvent]) -> Iterator[Judged]:
    # A hardware fault has consequences on other GPUs too; an application's only on its own.
    hardware_cause = any(_origin_as_a_cause(event) == "hardware" for event in events)
    with_own_cause = {event.address for event in events if _origin_as_a_cause(event)}
    lost_with_xid = {
        e.address for e in events if (e.kind, e.code) == ("xid", xids.FELL_OFF_THE_BUS)
    }
    lost: set[str | None] = set()
    lines_of: Counter[str] = Counter()
    for event in events:
        lines_of[event.kind] += event.lines
    for event in events:
        if event.kind == "gpu_lost" and event.address in lost_with_xid:
            continue
        if any(lines_of[kind] for kind in _ECHOES.get(event.kind, ())):
            continue
        # A record's first line comes before the one that says that it was corrected.
        if (
            event.kind == "firmware_report"
            and lines_of[event.kind] <= lines_of["firmware_corrected"]
        ):
            continue
        if event.kind == "xid":
            has_a_cause = hardware_cause or event.address in with_own_cause
            severity, signature, noun, meaning = _judge_xid(event, has_a_cause)
            if event.code in xids.LINK_ERRORS and lost and event.address not in lost:
                severity, meaning = None, f"Xid {event.code}: a link failed after a GPU was lost"
        elif event.kind == "sxid":
            severity, signature, noun, meaning = _judge_sxid(event, bool(lost))
        else:
            severity, signature, noun, meaning = _OTHER[event.kind]
            if event.kind in _AFTERMATH and hardware_cause:
                severity, meaning = None, f"{meaning}: a consequence of another event"
            elif event.kind == "firmware_corrected" and event.lines > _MOST_CORRECTED_BY_FIRMWARE:
                severity = "error"
        if xids.has_lost_the_gpu(signature):
            lost.add(event.address)

        lines = f"{event.lines:,} lines, first" if event.lines > 1 else "logged"
        yield Judged(event, severity, signature, noun, f"{meaning} [{lines}: {event.first_line}]")


def _origin_as_a_cause(event: KernelEvent) -> str | None:
    if event.kind != "xid":
        return "hardware" if event.kind in ("sxid", "gpu_lost") else None
    origin = "hardware" if event.fatal else xids.classify(event.code or 0).origin
    return origin if origin in ("hardware", "unclear") and not event.consequence else None


def _judge_xid(event: KernelEvent, has_a_cause: bool) -> tuple[Severity | None, str, str, str]:
    xid, signature = xids.classify(event.code or 0), f"xid.{event.code}"
    meaning = f"Xid {event.code}, {xid.meaning}"
    if xid.origin == "informational":
        return None, signature, "GPU", meaning
    if xid.origin == "consequence" or event.consequence:
        if has_a_cause:
            return None, signature, "GPU", f"{meaning}: a consequence of another event"
        return (
            "error",
            signature,
            "GPU",
            f"{meaning}: a consequence, whose cause is not in this log",
        )
    failed = xid.origin == "hardware" or (event.code in xids.NVLINK_5 and event.fatal)
    return "fail" if failed else "error", signature, "GPU", f"{meaning}. Next: {xid.action}"


def _judge_sxid(event: KernelEvent, a_gpu_is_lost: bool) -> tuple[Severity | None, str, str, str]:
    signature, meaning = f"sxid.{event.code}", f"SXid {event.code}"
    if event.code == xids.SWITCH_LINK_DOWN and a_gpu_is_lost:
        return None, signature, "NVSwitch", f"{meaning}: links went down after a GPU was lost"
    if event.fatal:
        return "fail", signature, "NVSwitch", f"{meaning}, fatal. Next: reboot, and test again"
    return "error", signature, "NVSwitch", f"{meaning}, not marked fatal. Next: test again"
