"""Points the real agent's clock and host probes at the model, for the life of this process."""

from __future__ import annotations

import math
import os
import time

from pytest_burnin.agent import monitor
from pytest_burnin.launch import child
from pytest_burnin.probes import host, host_counters, kernel_log
from pytest_burnin.simulation.hardware.host import counters
from pytest_burnin.simulation.hardware.kernel import ModelledKernelLog
from pytest_burnin.simulation.hardware.server import ModelledServer


class _NeverSilent:
    """A modelled sampler cannot hang, however far apart its samples are."""

    def seconds(self) -> float:
        return 0.0


def stand_in_for_this_machine(server: ModelledServer) -> None:
    files = {host.ROOT / "proc/sys/kernel/random/boot_id": server.boot_id}
    os.environ.clear()  # it starts no process, yet would copy all of this for each rank
    for module, name, stand_in in (
        (time, "monotonic", server.clock.monotonic),
        (time, "time", server.clock.time),
        (child, "TICK_SECONDS", math.inf),  # or a stopwatch would take a long tick for a Ctrl-Z
        (monitor, "Stopwatch", _NeverSilent),
        (host, "read", files.get),
        (host_counters, "snapshot", lambda: counters(server)),
        (kernel_log, "KernelLogReader", lambda: ModelledKernelLog(server)),
        (kernel_log, "read_all", lambda _: list(ModelledKernelLog(server).records(0))),
        (kernel_log, "problem", lambda: None),
    ):
        assert hasattr(module, name), f"{module.__name__} no longer has {name}"
        setattr(module, name, stand_in)
