"""What the host probes would read from a simulated server."""

from __future__ import annotations

from pytest_burnin import __version__
from pytest_burnin.diagnosis.telemetry.counter_deltas import HOUR
from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.hardware import nvml
from pytest_burnin.simulation.hardware.server import DRIVER, KERNEL, TORCH, SimulatedServer

_SOCKETS = 2
_DIMMS = 32
_FAULTY_DIMM = "DIMM CPU1_C1"
_FREE_DISK_BYTES = 800 * 10**9


def _nics(server: SimulatedServer) -> list[str]:
    count = len(server.slots) - server.has("missing_nic")
    return [f"0000:{0xE0 + slot:02x}:00.0" for slot in range(count)]


def _drives(server: SimulatedServer) -> list[str]:
    return ["nvme0n1"] if server.has("missing_drive") else ["nvme0n1", "nvme1n1"]


def discover(server: SimulatedServer, processors: int, with_driver: bool) -> Message:
    system, each = server.system, server.system.cores // _SOCKETS
    nodes = {node: list(range(node * each, (node + 1) * each)) for node in range(_SOCKETS)}
    gpus = [nvml.identity(gpu, index, nodes) for index, gpu in enumerate(server.gpus.values())]
    dimms = _DIMMS - server.has("missing_dimm")
    return {
        "gpus": gpus if with_driver else [],
        "driver": DRIVER,
        "on_bus": [gpu["pci"] for gpu in gpus],
        "nvswitches": [f"0000:{5 + n:02x}:00.0" for n in range(system.nvswitches)],
        "other_accelerators": [],
        "traces_of_gpus": [],
        "virtual": False,
        "host": {
            "processor": system.processor,
            "cpu_cores": system.cores,
            "memory_bytes": system.host_memory_gib * 2**30 * dimms // _DIMMS,
            "nics": _nics(server),
            "drives": _drives(server),
            "bios": "1.4.2" if server.has("odd_bios") else "1.6.7",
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
        "logs_sxids": True,
        "missing_tools": [],
        "is_root": True,
        "dcgm_complaint": None,
        "has_nvidia_smi": True,
        "torch_has_cuda": True,
        "free_bytes": _FREE_DISK_BYTES,
    }


def counters(server: SimulatedServer) -> Message:
    found = {
        "machine_checks": server.count_of("machine_check"),
        f"edac_corrected.{_FAULTY_DIMM}": server.accrued("dimm_errors", HOUR),
    }
    for kind in ("corrected", "uncorrected"):
        found |= {f"edac_{kind}.memory controller mc{socket}": 0 for socket in range(_SOCKETS)}
    for gpu in server.gpus.values():
        found[f"aer_corrected.{gpu.pci}"] = gpu.accrued("pcie_errors", HOUR)
        found[f"aer_uncorrected.{gpu.pci}"] = gpu.count_of("pcie_fault")
    found |= {f"present.NIC {address}": 0 for address in _nics(server)}
    found |= {f"present.drive {name}": 0 for name in _drives(server)}
    return {"counters": found, "state": {}}
