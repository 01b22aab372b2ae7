"""What the errors of CUDA, cuBLAS and NCCL say."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_burnin.diagnosis.crashes.ending import Cause

SYSTEM_NOT_READY = 802  # cuInit's status while the fabric manager is not up
IF_THE_GPU_IS_BUSY = "look at `nvidia-smi -q -d COMPUTE`"

# The texts of cudaGetErrorString, of cuBLAS statuses, and of NCCL and gloo, in lower case.
ERROR_TEXTS: dict[Cause, str] = {
    "ecc_error": "uncorrectable ecc error",
    "nvlink_error": "uncorrectable nvlink error",
    "launch_failure": "unspecified launch failure|cuda error: unknown error",
    "launch_timeout": "the launch timed out",
    "kernel_error": "illegal (memory access|instruction)|misaligned address|hardware stack error"
    "|invalid program counter|cublas_status_execution_failed",
    "gpu_busy": "busy or unavailable",
    "peer_lost": "remote (process|error)|connection (closed|reset)",
}
