"""Decides whether a workload that gave no result is the hardware's fault."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Any

from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import duration

CRASHED = "load.crashed"
HUNG = "load.hung"
STOPPED = "load.stopped"

# The texts of cudaGetErrorString and of cuBLAS statuses, in lower case.
_HARDWARE_ERRORS = {
    "uncorrectable ecc error": "ecc.uncorrected",
    "uncorrectable nvlink error": "nvlink.uncorrected",
    "unspecified launch failure": CRASHED,
    "cuda error: unknown error": CRASHED,
    "the launch timed out": HUNG,
}
# A bad kernel raises these too, so they count against the GPU only in a shipped workload.
_KERNEL_ERRORS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "hardware stack error",
    "invalid program counter",
    "cublas_status_execution_failed",
)
# Any other signal was sent by a person, or by the kernel for want of memory.
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


def explain(ending: Mapping[str, Any], shipped: bool) -> Finding:
    """`ending` is the agent's account of how a workload's process ended."""
    under_load = ending["started"]
    when = f"{duration(ending['seconds'])} into the load" if under_load else "before the load"
    if ending["kind"] == "fault":
        return Finding(ending["severity"], ending["signature"], ending["message"])
    if ending["kind"] == "raised":
        return _explain_exception(ending["message"], when, under_load, shipped)
    if ending["kind"] == "stopped":
        return Finding("error", STOPPED, f"its load was stopped {when}, {ending['message']}")
    if ending["kind"] == "hung":
        if under_load:
            return Finding("fail", HUNG, f"hung under load: {ending['message']}")
        return Finding("error", "load.not_started", ending["message"])
    code = ending["returncode"]
    if code >= 0:
        return Finding("error", "load.exited", f"the workload exited with status {code} {when}")
    name = signal.strsignal(-code) or "unknown signal"
    if -code in _FAULT_SIGNALS and under_load:
        return Finding("fail", CRASHED, f"crashed {when} (signal {-code}, {name})")
    hint = "; the host may have run out of memory" if -code == signal.SIGKILL else ""
    return Finding("error", "load.killed", f"the workload got signal {-code} ({name}) {when}{hint}")


def _explain_exception(message: str, when: str, under_load: bool, shipped: bool) -> Finding:
    lowered = message.lower()
    signature = next((name for text, name in _HARDWARE_ERRORS.items() if text in lowered), None)
    if shipped and any(text in lowered for text in _KERNEL_ERRORS):
        signature = CRASHED
    # Before the load, the vaguer errors are more often a driver that is not set up.
    if signature and (under_load or signature not in (CRASHED, HUNG)):
        return Finding("fail", signature, f"died {when}: {message}")
    advice = "; look at `nvidia-smi -q -d COMPUTE`" * ("busy or unavailable" in lowered)
    return Finding("error", "load.exception", f"the workload raised {when}: {message}{advice}")


def could_be_a_consequence(finding: Finding) -> bool:
    """Whether a fault in another part could have done this to a good GPU."""
    return finding.signature in (CRASHED, HUNG, "nvlink.uncorrected")


def could_be_software(finding: Finding) -> bool:
    """Whether it would prove nothing against a GPU if every GPU did the same."""
    return finding.signature in (CRASHED, HUNG)
