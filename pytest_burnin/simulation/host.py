"""What the host probes would read from a modelled server."""

from __future__ import annotations

from pytest_burnin import __version__
from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation import driver
from pytest_burnin.simulation.server import DRIVER, KERNEL, TORCH, ModelledServer

_SOCKETS = 2
_DRIVES = ["nvme0n1", "nvme1n1"]
_FREE_DISK_BYTES = 800 * 10**9


def _nics(server: ModelledServer) -> list[str]:
    return [f"0000:{0xE0 + slot:02x}:00.0" for slot in range(len(server.system.modules))]


def discover(server: ModelledServer, processors: int, with_driver: bool) -> Message:
    system, each = server.system, server.system.cores // _SOCKETS
    nodes = {node: list(range(node * each, (node + 1) * each)) for node in range(_SOCKETS)}
    gpus = [driver.identity(gpu, index, nodes) for index, gpu in enumerate(server.gpus.values())]
    return {
        "gpus": gpus if with_driver else [],
        "driver": DRIVER,
        "on_bus": [gpu["pci"] for gpu in gpus],
        "nvswitches": [f"0000:{5 + n:02x}:00.0" for n in range(system.nvswitches)],
        "host": {
            "processor": system.processor,
            "cpu_cores": system.cores,
            "memory_bytes": system.host_memory_gib * 2**30,
            "nics": _nics(server),
            "drives": _DRIVES,
            "bios": "1.6.7",
        },
        "numa_nodes": nodes,
        "device_files": [f"/dev/nvidia{gpu['index']}" for gpu in gpus],
        "processors": [
            {"kind": "cpu", "index": n, "uuid": f"CPU-{n}", "name": system.processor, "cpus": [n]}
            for n in range(processors)
        ],
        "software": {
            "kernel": KERNEL,
            "driver": DRIVER,
            "python": "3.12.3",
            "torch": TORCH,
            "triton": "3.5.0",
            "nvidia-ml-py": "13.580.82",
            "pytest-burnin": __version__,
        },
    }


def abilities() -> Message:
    """What a survey adds to a snapshot."""
    return {
        "kernel_log_problem": None,
        "kernel_log_denied": False,
        "deaf": [],
        "sudoers": {},
        "has_dcgm": True,
        "has_nvidia_smi": True,
        "torch_has_cuda": True,
        "free_bytes": _FREE_DISK_BYTES,
    }


def counters(server: ModelledServer) -> Message:
    names = ["machine_checks"]
    for kind in ("corrected", "uncorrected"):
        names += [f"edac_{kind}.memory controller mc{socket}" for socket in range(_SOCKETS)]
        names += [f"aer_{kind}.{gpu.pci}" for gpu in server.gpus.values()]
    names += [f"present.NIC {address}" for address in _nics(server)]
    names += [f"present.drive {name}" for name in _DRIVES]
    return {"counters": dict.fromkeys(names, 0), "state": {}}
