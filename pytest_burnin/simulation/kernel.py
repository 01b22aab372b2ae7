"""A modelled server's kernel log. It follows from the time alone, so every agent reads the same."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_burnin.probes.kernel_log import Record
from pytest_burnin.simulation.clock import uptime
from pytest_burnin.simulation.server import DRIVER, KERNEL, ModelledServer

_AT_BOOT = (
    (0.0, f"Linux version {KERNEL} (simulated)"),
    (14.2, f"NVRM: loading NVIDIA UNIX Open Kernel Module  {DRIVER}"),
)
_LINES_OF = {
    "off_the_bus": (
        "NVRM: GPU at PCI:{slot}: {gpu.uuid}",
        "NVRM: GPU Board Serial Number: {gpu.serial}",
        "NVRM: Xid (PCI:{slot}): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
        "NVRM: GPU {gpu.pci}: GPU has fallen off the bus.",
    ),
    "uncorrected_ecc": (
        "NVRM: Xid (PCI:{slot}): 48, pid='<unknown>', name=<unknown>, An uncorrectable double bit "
        "error (DBE) has been detected on GPU in the framebuffer at partition 3, subpartition 1.",
    ),
}


class ModelledKernelLog:
    """Stands in for `KernelLogReader`."""

    problem = None

    def __init__(self, server: ModelledServer) -> None:
        self._server = server
        self._read = 0

    def records(self, _most_reads: int) -> Iterator[Record]:
        lines = [
            (uptime(planted.at), line.format(gpu=gpu, slot=gpu.pci.partition(".")[0]))
            for gpu in self._server.gpus.values()
            for planted in gpu.planted
            if planted.at <= self._server.clock.elapsed
            for line in _LINES_OF.get(planted.fault, ())
        ]
        for at, text in sorted([*_AT_BOOT, *lines], key=lambda line: line[0])[self._read :]:
            self._read += 1
            yield Record(self._read - 1, f"[{at:12.6f}] {text}")
