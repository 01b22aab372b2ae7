"""Why a value could not be read, and which gates this account therefore cannot judge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the probes import this module, and must start quickly
    from pytest_burnin.spec.profile import Profile

SRAM_FLAG = "sram_threshold_exceeded"
UNREPAIRABLE_FLAG = "unrepairable_memory"

NOT_SUPPORTED = "the driver does not report it for this GPU"
NO_PERMISSION = "reading it needs root"
TOO_OLD = "the driver, or nvidia-ml-py, is too old to report it"
NO_EDAC = "the kernel keeps no EDAC counters; load the EDAC module for this processor"
NO_AER = "the kernel keeps no AER counters; the firmware or a hypervisor may own them"
NO_NVLINKS = (
    "it has NVLink switches, and no NVLink was found up; look at `nvidia-smi nvlink --status` "
    "and Fabric Manager"
)

_NEVER_WAIVED = ("xid.events", "census.nvlinks_down")
# Any other reason may be a symptom, and is never waived.
_LASTING = (NOT_SUPPORTED, NO_PERMISSION, TOO_OLD)
_ROOT_FAILED = "it needs root, and the read through `"
_GATES_THAT_READ = {
    "ecc_on": ["setting.ecc"],
    "power_limit": ["setting.power_limit", "power.reached", "steps.swing"],
    "default_power_limit": ["setting.power_limit"],
    "processes": ["setting.idle"],
    "memory_bytes": ["census.gpu_memory"],
    "ecc_uncorrected_ever": ["census.lifetime_ecc"],
    "ecc_uncorrected": ["ecc.uncorrected"],
    "ecc_corrected": ["ecc.corrected"],
    "remapped_rows": ["census.remapped_rows", "census.lasting_faults", "ecc.remap"],
    SRAM_FLAG: ["ecc.sram"],
    "pcie_replays": ["pcie.replays"],
    "pcie_width": ["pcie.width"],
    "pcie_generation": ["pcie.generation"],
    "temperature": ["thermal.core", "thermal.above_peers"],
    "memory_temperature": ["thermal.memory"],
    "power": ["power.reached", "steps.swing"],
    "clock_reasons": [
        "thermal.slowdown",
        "power.brake",
        "power.hardware_slowdown",
        "steps.brake",
        "steps.hardware_slowdown",
        "slowdown.thermal",
        "slowdown.brake",
    ],
}
_WITH_NVLINKS = {
    "nvlinks_up": ["census.nvlinks_down"],
    "nvlink_speed": ["census.nvlink_speed"],
    "nvlink_bit_error_rate": ["nvlink.bit_error_rate"],
    "nvlink_flaps.0": ["nvlink.faults"],
    "nvlink_uncorrected.0": ["nvlink.faults"],
    "nvlink_replays.0": ["nvlink.replays"],
    "nvlink_corrected.0": ["nvlink.corrected"],
}


def logs_sxids(gpus_on_the_bus: Sequence[str], nvswitches: Sequence[str]) -> bool:
    """Only the driver of NVSwitches on the PCI bus does. A sandbox may hide the whole bus."""
    return bool(nvswitches) or not gpus_on_the_bus


def no_kernel_log(problem: str) -> str:
    if _is_root_failure(problem):
        return f"the kernel log cannot be read: {problem}"
    fix = "run as root, with CAP_SYSLOG, or with the launcher's 'privileged' prefix"
    return f"the kernel log cannot be read ({problem}); {fix}"


def root_failed(privileged: Sequence[str], why: str) -> str:
    return f"{_ROOT_FAILED}{' '.join(privileged)}` failed ({why})"


def _is_root_failure(reason: str) -> bool:
    return _ROOT_FAILED in reason


def wants_root(reason: str) -> bool:
    return reason == NO_PERMISSION or _is_root_failure(reason)


def unjudgeable(survey: Mapping[str, Any], profile: Profile) -> dict[str, str]:
    """Those of `unreadable` that a detected profile may waive.

    Not Xids or NVLinks, without which a burn-in proves too little, nor what a broken prefix hides.
    """
    reasons = unreadable(survey, profile)
    return {
        n: why for n, why in reasons.items() if n not in _NEVER_WAIVED and not _is_root_failure(why)
    }


def unreadable(survey: Mapping[str, Any], profile: Profile) -> dict[str, str]:
    """The reason, for each gate that the profile would judge. `survey` is the agent's."""
    reasons, has_nvlinks = {}, profile.device.has_nvlinks
    working = [gpu for gpu in survey["gpus"].values() if not gpu["fault"]]
    for key, gates in {**_GATES_THAT_READ, **(_WITH_NVLINKS if has_nvlinks else {})}.items():
        whys = [gpu["unread"].get(key) for gpu in working]
        if whys and all(why in _LASTING or _is_root_failure(why or "") for why in whys):
            reasons.update(dict.fromkeys(gates, whys[0]))

    if profile.device.has_only_switches and working:
        reasons["census.nvlinks_down"] = NO_NVLINKS

    kept = {name.partition(".")[0] for name in survey["host"]["counters"]}
    if "edac_corrected" not in kept:
        reasons["host.memory_corrected"] = NO_EDAC
    if "aer_corrected" not in kept:
        reasons["pcie.corrected"] = NO_AER
    if problem := survey["kernel_log_problem"]:
        needs_the_log = {
            "host.device_faults": True,
            "xid.events": bool(survey.get("deaf")),
            "sxid.events": has_nvlinks and survey["logs_sxids"],
            "host.machine_checks": "machine_checks" not in kept,
            "pcie.uncorrected": "aer_uncorrected" not in kept,
        }
        reasons |= {gate: no_kernel_log(problem) for gate, does in needs_the_log.items() if does}
    if not survey["has_dcgm"]:
        reasons["dcgm.diag"] = "dcgmi is not on the PATH"
    judged = {name for name, gate in profile.gates.items() if gate.is_judged}
    return {name: reason for name, reason in reasons.items() if name in judged}
