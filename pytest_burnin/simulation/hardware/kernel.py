"""A simulated server's kernel log. It follows from the time alone, so all agents agree."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_burnin.probes.kernel_log import KernelLogReader, Record
from pytest_burnin.simulation.clock import uptime
from pytest_burnin.simulation.hardware.server import DRIVER, KERNEL, SimulatedServer

_AT_BOOT = (
    (0.0, f"Linux version {KERNEL} (simulated)"),
    (14.2, f"NVRM: loading NVIDIA UNIX Open Kernel Module  {DRIVER}"),
)
_XID = "NVRM: Xid (PCI:{slot}): %d, pid='<unknown>', name=<unknown>, "
_OF_A_GPU = {
    "off_the_bus": (
        "NVRM: GPU at PCI:{slot}: {gpu.uuid}",
        "NVRM: GPU Board Serial Number: {gpu.serial}",
        _XID % 79 + "GPU has fallen off the bus.",
        "NVRM: GPU {gpu.pci}: GPU has fallen off the bus.",
    ),
    "uncorrected_ecc": (
        _XID % 48 + "An uncorrectable double bit error (DBE) has been detected on GPU in the "
        "framebuffer at partition 3, subpartition 1.",
    ),
    "gsp_timeout": (_XID % 119 + "Timeout after 6s of waiting for RPC response from GSP!",),
    "pcie_fault": (
        "nvidia {gpu.pci}: PCIe Bus Error: severity=Uncorrected (Non-Fatal), "
        "type=Transaction Layer, (Requester ID)",
    ),
}
_OF_THE_SERVER = {
    "nvswitch_fault": "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 62",
    "machine_check": "mce: [Hardware Error]: CPU 17: Machine Check Exception: 5 Bank 1: "
    "bd80000000100134",
    "failing_drive": "critical medium error, dev nvme1n1, sector 1953125 op 0x0:(READ) flags 0x0",
    "hot_nic": "mlx5_core 0000:e0:00.0: temp_warn:173:(pid 0): High temperature on sensors",
}


class SimulatedKernelLog(KernelLogReader):
    problem = None

    def __init__(self, server: SimulatedServer) -> None:
        self._server = server
        self._read = 0

    def records(self, most_reads: int) -> Iterator[Record]:
        server = self._server
        lines = [
            (planted.at, line.format(gpu=gpu, slot=gpu.pci.partition(".")[0]))
            for gpu in server.gpus.values()
            for planted in gpu.planted
            for line in _OF_A_GPU.get(planted.fault, ())
        ]
        lines += [(p.at, line) for p in server.planted if (line := _OF_THE_SERVER.get(p.fault))]
        logged = [(uptime(at), line) for at, line in lines if at <= server.clock.elapsed]
        for at, text in sorted([*_AT_BOOT, *logged], key=lambda line: line[0])[self._read :]:
            self._read += 1
            yield Record(self._read - 1, f"[{at:12.6f}] {text}")
