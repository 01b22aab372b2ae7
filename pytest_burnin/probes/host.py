"""What the host says of itself through /sys, /proc and /dev."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

ROOT = Path("/")

_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers; an NVSwitch is a bridge


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def _pci_device(address: str) -> Path:
    return ROOT / "sys/bus/pci/devices" / address


def gpus_on_the_bus() -> list[str]:
    """PCI addresses of NVIDIA GPUs, whether or not a driver has them."""
    return sorted(
        device.name
        for device in (ROOT / "sys/bus/pci/devices").glob("*")
        if _read(device / "vendor") == _NVIDIA
        and (_read(device / "class") or "").startswith(_GPU_CLASSES)
        and not (device / "physfn").exists()
    )


def gpu_device_files() -> list[str]:
    names = (path.name for path in (ROOT / "dev").glob("nvidia*"))
    return sorted(f"/dev/{name}" for name in names if re.fullmatch(r"nvidia\d+", name))


def _cpu_list(text: str) -> set[int]:
    cpus: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def locality(address: str) -> tuple[int | None, list[int]]:
    """A PCI device's NUMA node, and those of that node's CPUs that this process may use."""
    node = int(_read(_pci_device(address) / "numa_node") or -1)
    local = _cpu_list(_read(_pci_device(address) / "local_cpulist") or "")
    return node if node >= 0 else None, sorted(local & os.sched_getaffinity(0))


def processor_name() -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", _read(ROOT / "proc/cpuinfo") or "", re.MULTILINE)
    return match[1] if match else platform.machine()


def processor_devices(count: int) -> list[dict[str, Any]]:
    """The processor as `count` devices of equal size. They share CPUs only if they must."""
    cpus = sorted(os.sched_getaffinity(0))
    each = max(1, len(cpus) // count)
    return [
        {
            "kind": "cpu",
            "index": index,
            "uuid": f"CPU-{index}",
            "name": processor_name(),
            "cpus": [cpus[(index * each + step) % len(cpus)] for step in range(each)],
        }
        for index in range(count)
    ]


def _total(pattern: str) -> int | None:
    values = [_read(path) for path in ROOT.glob(pattern)]
    numbers = [int(value) for value in values if value and value.isdigit()]
    return sum(numbers) if numbers else None


def counters() -> dict[str, float | None]:
    """None where the host does not keep the counter."""
    interrupts = _read(ROOT / "proc/interrupts") or ""
    machine_checks = re.search(r"^\s*MCE:([\d ]+)", interrupts, re.MULTILINE)
    return {
        "machine checks": sum(map(int, machine_checks[1].split())) if machine_checks else None,
        "corrected memory errors": _total("sys/devices/system/edac/mc/mc*/ce_count"),
        "uncorrected memory errors": _total("sys/devices/system/edac/mc/mc*/ue_count"),
        "thermal throttles": _total(
            "sys/devices/system/cpu/cpu*/thermal_throttle/core_throttle_count"
        ),
        "load average": round(os.getloadavg()[0], 2),
    }
