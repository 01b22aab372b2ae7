"""How a workload's process ended. Signals and libraries' error texts are read here, and once."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from typing import Any, Literal

from pytest_burnin.nvidia.cuda_errors import ERROR_TEXTS
from pytest_burnin.results.faults import Severity

Cause = Literal[
    "returned",
    "fault",  # the workload gave its own verdict
    "stopped",  # by the agent
    "hung",
    "exited",
    "crashed",  # on a signal that a fault raises
    "killed",  # on any other: sent by a person, or by the kernel for want of memory
    # The rest are exceptions.
    "ecc_error",
    "nvlink_error",
    "launch_failure",
    "launch_timeout",
    "kernel_error",  # a bad CUDA kernel raises these too
    "gpu_busy",
    "peer_lost",
    "exception",
]

_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


@dataclass(frozen=True)
class Ending:
    cause: Cause
    message: str = ""  # for people only
    value: Any = None  # that it returned
    severity: Severity = "error"  # of a `fault`, as is the signature
    signature: str = ""
    returncode: int = 0
    # The agent adds the rest.
    started: bool = False  # it had passed the first barrier
    seconds: float = 0  # since then
    frozen_for: float = 0  # a rank of a job: since its last pulse
    stuck_alone_for: float = 0  # and since it was last in a collective, or made progress

    @staticmethod
    def raised(message: str) -> Ending:
        causes = (c for c, text in ERROR_TEXTS.items() if re.search(text, message.lower()))
        return Ending(next(causes, "exception"), message)

    @staticmethod
    def exited(returncode: int) -> Ending:
        if returncode >= 0:
            return Ending("exited", returncode=returncode)
        is_a_crash = -returncode in _FAULT_SIGNALS
        return Ending("crashed" if is_a_crash else "killed", returncode=returncode)
