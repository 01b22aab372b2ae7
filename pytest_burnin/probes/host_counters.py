"""The host's error counters. One that it does not keep is absent, never zero."""

from __future__ import annotations

import os
import re
from typing import Any

from pytest_burnin.probes import host

_AER_FILES = {
    "aer_corrected": ("aer_dev_correctable",),
    "aer_uncorrected": ("aer_dev_fatal", "aer_dev_nonfatal"),
}


def snapshot() -> dict[str, Any]:
    """Names are a kind, and after a dot the part that it counts for."""
    counters = {**_edac("ce", "edac_corrected"), **_edac("ue", "edac_uncorrected"), **_aer()}
    for noun, names in (("NIC", host.nics()), ("drive", host.drives())):
        counters |= {f"present.{noun} {name}": 0 for name in names or ()}
    interrupts = host.read(host.ROOT / "proc/interrupts") or ""
    if machine_checks := re.search(r"^\s*MCE:([\d ]+)", interrupts, re.MULTILINE):
        counters["machine_checks"] = sum(map(int, machine_checks[1].split()))
    files = host.ROOT.glob("sys/devices/system/cpu/cpu*/thermal_throttle/core_throttle_count")
    throttles = [count for count in map(host.count, files) if count is not None]
    state = {"load_average": round(os.getloadavg()[0], 2)}
    if throttles:
        counters["thermal_throttles"] = sum(throttles)
    return {"counters": counters, "state": state}


def _edac(prefix: str, name: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for controller in host.ROOT.glob("sys/devices/system/edac/mc/mc*"):
        by_part = {
            f"DIMM {host.read(file.with_name('dimm_label')) or file.parent.name}": file
            for file in controller.glob(f"*/dimm_{prefix}_count")
        }
        rest = f"{prefix}_noinfo_count" if by_part else f"{prefix}_count"
        by_part[f"memory controller {controller.name}"] = controller / rest
        for part, file in by_part.items():
            if (count := host.count(file)) is not None:
                found[f"{name}.{part}"] = found.get(f"{name}.{part}", 0) + count
    return found


def _aer() -> dict[str, int]:
    found = {}
    for device in host.ROOT.glob("sys/bus/pci/devices/*"):
        for name, files in _AER_FILES.items():
            text = "\n".join(host.read(device / file) or "" for file in files)
            if totals := re.findall(r"^TOTAL_ERR_\w+ (\d+)", text, re.MULTILINE):
                found[f"{name}.{device.name}"] = sum(map(int, totals))
    return found
