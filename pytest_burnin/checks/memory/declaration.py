"""The same patterns in each GPU's memory and in the host's."""

from typing import TypedDict

from pytest_burnin.diagnosis.measurements.mismatches import BadSweep
from pytest_burnin.loads import Load, Setting, Sizing

CHECK_MEMORY = "pytest_burnin.checks.memory.workload:check_memory"
# Where a size is a share, a large server is assumed. A pass sweeps the memory about fifty times.
_GPU_BYTES, _GPU_BYTES_PER_SECOND = 192 * 2**30, 5e9
_HOST_BYTES, _HOST_BYTES_PER_SECOND = 2 * 2**40, 1e9


class Patterns(TypedDict):
    bytes: int
    free_bytes: int
    passes: int
    kernels: str
    words_checked: dict[str, int]  # by pattern
    words_wrong: dict[str, int]
    bad_sweeps: list[BadSweep]
    bandwidth: float  # GB/s


def _seconds(run: Sizing, size: float, whole: int, bytes_per_second: float) -> float:
    """`size` is in bytes, or a share of `whole`. The last pass can begin as the time runs out."""
    last_pass = (size * whole if size <= 1 else size) / bytes_per_second
    return run.durations.memory_patterns + last_pass + 2 * run.durations.retention_pause


LOADS = [
    Load(
        "suites/l10/test_memory.py",
        order=30,
        gates=("memory.",),
        settings=(
            Setting("memory_patterns", gpu="2s 3m 30m", cpu="2s 3m 30m"),
            Setting("memory_size", "4GiB 97% 97%", "64MiB 1GiB 2GiB", "size", sets="depth"),
            Setting("retention_pause", gpu="1s 30s 5m", cpu="1s 30s 5m"),
        ),
        seconds=lambda run: _seconds(
            run, run.durations.memory_size, _GPU_BYTES, _GPU_BYTES_PER_SECOND
        ),
        title="memory patterns",
        proven_by=("memory.errors",),
        workloads=(CHECK_MEMORY,),
    ),
    Load(
        "suites/l10/test_host_memory.py",
        order=40,
        gates=("host.memory_errors",),
        settings=(
            Setting("host_memory_size", "256MiB 16GiB 75%", "256MiB 1GiB 2GiB", "size", "depth"),
        ),
        seconds=lambda run: _seconds(
            run, run.durations.host_memory_size, _HOST_BYTES, _HOST_BYTES_PER_SECOND
        ),
        workloads=(CHECK_MEMORY,),
    ),
]
