"""What is wrong in a snapshot from `nvidia-smi`."""

from __future__ import annotations

from pytest_burnin.diagnosis.logs.outcome import Diagnosis, diagnose_complaints
from pytest_burnin.nvidia.nvidia_smi import Smi, SmiGpu
from pytest_burnin.nvidia.throttling import is_near_its_limit
from pytest_burnin.results.faults import Severity
from pytest_burnin.results.numbers import counted

_RMA = "run NVIDIA's field diagnostic for an RMA"
_RESET = "reset the GPU and test again"
FLAGS = {
    "remapped_row_failure": ("remap.failed", f"a row remap has failed; {_RMA}"),
    "sram_threshold_exceeded": ("ecc.sram_threshold", f"too many SRAM errors; {_RMA}"),
    "unrepairable_memory": ("remap.failed", f"it has memory that cannot be repaired; {_RMA}"),
    "remapped_row_pending": ("remap.pending", f"a row remap is pending; {_RESET}"),
    "channel_repair_pending": ("repair.pending", f"a channel repair is pending; {_RESET}"),
    "tpc_repair_pending": ("repair.pending", f"a TPC repair is pending; {_RESET}"),
    "pending_retirement": ("remap.pending", f"a page retirement is pending; {_RESET}"),
    "reset_required": ("gpu.reset_required", f"the driver asks for a reset; {_RESET}"),
    "pending_blacklist": ("remap.pending", f"a page retirement is pending; {_RESET}"),
}
# The power cap is normal under load, so it is not here.
_SLOWDOWNS: dict[str, tuple[Severity, str, str]] = {
    "sw_thermal_slowdown": ("fail", "slowdown.thermal", "it is slowed by heat; check its cooling"),
    "hw_thermal_slowdown": ("fail", "slowdown.thermal", "it is slowed by heat; check its cooling"),
    "hw_power_brake_slowdown": ("fail", "slowdown.brake", "its power brake is on; check the PSUs"),
    "hw_slowdown": ("error", "slowdown.hardware", "hardware slowdown is on, a fault if it lasts"),
}


def diagnose_nvidia_smi(smi: Smi) -> Diagnosis:
    diagnosis = diagnose_complaints(smi)
    for gpu in smi.gpus:
        _diagnose_gpu(gpu, diagnosis)
    listed = len({gpu.address for gpu in smi.gpus})
    if not smi.complete:
        diagnosis.cut_short("nvidia-smi's output is cut short or damaged")
    elif not listed and not smi.complaints:
        diagnosis.add("error", "gpu.none", "nvidia-smi lists no GPU")
    elif smi.attached and smi.attached > listed:
        diagnosis.notes.append(
            f"only {listed} of the {smi.attached} attached GPUs are in this file"
        )
    return diagnosis


def _diagnose_gpu(gpu: SmiGpu, diagnosis: Diagnosis) -> None:
    details = {"module": gpu.module, "serial": gpu.serial}
    known = ", ".join(f"{name} {value}" for name, value in details.items() if value)
    part = f"GPU {gpu.address}" + (f" ({known})" if known else "")

    def add(severity: Severity, signature: str, message: str) -> None:
        diagnosis.add(severity, signature, message, part)

    if gpu.unreadable:
        lost = gpu.unreadable.startswith("GPU ")
        add("fail" if lost else "error", "gpu.unreadable", f"its values read {gpu.unreadable!r}")
    if gpu.recovery_action:
        add("fail", "gpu.reset_required", f"the driver asks for: {gpu.recovery_action}")
    if gpu.uncorrected_volatile:
        errors = counted(gpu.uncorrected_volatile, "uncorrected ECC error")
        add("fail", "ecc.uncorrected", f"{errors} since the driver was loaded")
    elif gpu.uncorrected_lifetime:
        errors = counted(gpu.uncorrected_lifetime, "uncorrected ECC error")
        add("error", "ecc.lifetime", f"{errors} in its past, which a new part should not have")
    elif gpu.remapped_for_uncorrected:
        rows = counted(gpu.remapped_for_uncorrected, "row")
        add("error", "ecc.lifetime", f"{rows} remapped after uncorrected errors in its past")
    fabric = ", ".join(f"{name} {value}" for name, value in gpu.fabric_troubles.items())
    if gpu.fabric_troubles.keys() & {"state", "status"}:
        why = f"it has not joined its NVLink fabric ({fabric}), so CUDA cannot start"
        add("error", "setting.fabric_manager", f"{why}; read Fabric Manager's log")
    elif fabric:
        why = f"its NVLink fabric is unhealthy ({fabric})"
        add("error", "fabric.unhealthy", f"{why}; the part is not isolated")
    for flag in gpu.flags:
        if flag in FLAGS:
            add("fail", *FLAGS[flag])
    for slowdown in gpu.slowdowns:
        if slowdown == "sw_thermal_slowdown" and not is_near_its_limit(*gpu.temperatures):
            diagnosis.notes.append(f"{part}: it shows software thermal slowdown, but is not hot")
        elif slowdown in _SLOWDOWNS:
            add(*_SLOWDOWNS[slowdown])
    if gpu.width and gpu.max_width and gpu.width < gpu.max_width:
        add(
            "error",
            "pcie.width",
            f"its PCIe link is x{gpu.width} of x{gpu.max_width}; reseat it if the slot is wider",
        )
    if gpu.mig_on:
        diagnosis.notes.append(f"{part}: MIG is on, which hides its remapped rows")
    if gpu.ecc_on is False or gpu.uncorrected_volatile is None:
        diagnosis.notes.append(f"{part}: ECC is off or not reported, so memory errors do not show")
