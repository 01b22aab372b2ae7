"""Decides whether a workload that gave no result is the hardware's fault."""

from __future__ import annotations

import signal

from pytest_burnin.diagnosis.crashes.ending import Cause, Ending
from pytest_burnin.nvidia.cuda_errors import IF_THE_GPU_IS_BUSY
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import duration

CRASHED = "load.crashed"
HUNG = "load.hung"
STOPPED = "load.stopped"

_HARDWARE_ERRORS: dict[Cause, str] = {
    "ecc_error": "ecc.uncorrected",
    "nvlink_error": "nvlink.uncorrected",
    "launch_failure": CRASHED,
    "launch_timeout": HUNG,
}


def explain(ending: Ending, shipped: bool) -> Finding:
    """A kernel error counts against the GPU only in a `shipped` workload, whose code is known."""
    cause, message, under_load = ending.cause, ending.message, ending.started
    when = f"{duration(ending.seconds)} into the load" if under_load else "before the load"
    if cause == "fault":
        return Finding(ending.severity, ending.signature, message)
    if cause == "stopped":
        return Finding("error", STOPPED, f"its load was stopped {when}, {message}")
    if cause == "hung":
        if under_load:
            return Finding("fail", HUNG, f"hung under load: {message}")
        return Finding("error", "load.not_started", message)
    if cause in ("exited", "crashed", "killed"):
        return _explain_exit(ending, when)
    signature = CRASHED if shipped and cause == "kernel_error" else _HARDWARE_ERRORS.get(cause)
    # Before the load, the vaguer errors are more often a driver that is not set up.
    if signature and (under_load or signature not in (CRASHED, HUNG)):
        return Finding("fail", signature, f"died {when}: {message}")
    advice = f"; {IF_THE_GPU_IS_BUSY}" if cause == "gpu_busy" else ""
    return Finding("error", "load.exception", f"the workload raised {when}: {message}{advice}")


def _explain_exit(ending: Ending, when: str) -> Finding:
    code = ending.returncode
    if ending.cause == "exited":
        return Finding("error", "load.exited", f"the workload exited with status {code} {when}")
    name = signal.strsignal(-code) or "unknown signal"
    if ending.cause == "crashed" and ending.started:
        return Finding("fail", CRASHED, f"crashed {when} (signal {-code}, {name})")
    hint = "; the host may have run out of memory" if -code == signal.SIGKILL else ""
    return Finding("error", "load.killed", f"the workload got signal {-code} ({name}) {when}{hint}")


def could_be_a_consequence(finding: Finding) -> bool:
    """Whether a fault in another part could have done this to a good GPU."""
    return finding.signature in (CRASHED, HUNG, "nvlink.uncorrected")


def could_be_software(finding: Finding) -> bool:
    """Whether it would prove nothing against a GPU if every GPU did the same."""
    return finding.signature in (CRASHED, HUNG)
