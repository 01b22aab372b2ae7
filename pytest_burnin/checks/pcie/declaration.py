"""Copies between the host and each GPU."""

from typing import TypedDict

from pytest_burnin.loads import Load, Setting

HOST_COPIES = "pytest_burnin.checks.pcie.workload:host_copies"
HOST_COPY_BYTES = 2**28  # 5 ms on an H100, so that starting a copy costs about 1%


class Copies(TypedDict):
    """Those in one direction."""

    copies: int
    wrong: int
    lost: int  # the wrong ones of which nothing arrived
    speed: float  # GB/s
    damage: str | None


LOADS = [
    Load(
        "suites/l10/test_pcie.py",
        order=10,
        gates=("pcie.copy_errors", "pcie.width", "pcie.generation", "pcie.host_", "pcie.gpu_"),
        settings=(Setting("pcie_copies", gpu="2s 30s 10m", cpu="2s 30s 10m"),),
        seconds=lambda run: run.durations.pcie_copies,
        title="PCIe copies",
        workloads=(HOST_COPIES,),
        reads={"pcie_width": ("pcie.width",), "pcie_generation": ("pcie.generation",)},
    )
]
