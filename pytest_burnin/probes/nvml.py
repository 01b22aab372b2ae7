"""GPUs as the driver sees them. What cannot be read is None, never zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from pytest_burnin.probes import host

_GPU_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: ("gpu.lost", "has fallen off the bus"),
    pynvml.NVML_ERROR_RESET_REQUIRED: ("gpu.reset_required", "needs a reset"),
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: ("gpu.no_power", "lacks auxiliary power"),
    pynvml.NVML_ERROR_CORRUPTED_INFOROM: ("gpu.inforom", "has a corrupted InfoROM"),
}


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Reader:
    """Reads one GPU, and remembers if any call says that the GPU itself is broken."""

    def __init__(self, open_handle: Callable[[], Any]) -> None:
        self.fault: dict[str, str] | None = None
        self._handle = self._guard(open_handle, essential=True)

    def get(self, name: str, *args: int, then: Callable[[Any], Any] = lambda x: x) -> Any:
        call = getattr(pynvml, f"nvmlDeviceGet{name}", None)
        if call is None or self._handle is None:
            return None
        return self._guard(lambda: then(call(self._handle, *args)), essential=name == "UUID")

    def _guard(self, call: Callable[[], Any], essential: bool) -> Any:
        try:
            return call()
        except pynvml.NVMLError as error:
            if error.value in _GPU_FAULTS:
                signature, problem = _GPU_FAULTS[error.value]
                message = f"the driver says that it {problem}"
                self.fault = {"severity": "fail", "signature": signature, "message": message}
            elif essential and not self.fault:
                message = f"the driver cannot open it: {error}"
                self.fault = {
                    "severity": "error",
                    "signature": "gpu.unreadable",
                    "message": message,
                }
            return None


def _pci_address(info: Any) -> str:
    """As sysfs and lspci write it. NVML uses capitals and an eight-digit domain."""
    domain, _, rest = _text(info.busId).lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _identity(index: int) -> dict[str, Any]:
    gpu = _Reader(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
    address = gpu.get("PciInfo", then=_pci_address)
    numa_node, cpus = host.locality(address) if address else (None, [])
    identity = {
        "kind": "gpu",
        "index": index,
        "uuid": gpu.get("UUID", then=_text) or f"unknown-{index}",
        "name": gpu.get("Name", then=_text),
        "serial": gpu.get("Serial", then=_text),
        "module": gpu.get("ModuleId") or None,  # cards say 0
        "pci": address,
        "vbios": gpu.get("VbiosVersion", then=_text),
        "capability": gpu.get("CudaComputeCapability", then=list),
        "numa_node": numa_node,
        "cpus": cpus,
    }
    return {**identity, "fault": gpu.fault}


def discover() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        gpus = [_identity(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return {"gpus": gpus, "driver": _text(pynvml.nvmlSystemGetDriverVersion())}
    except pynvml.NVMLError as error:
        return {"gpus": [], "driver_error": str(error)}


def snapshot(uuid: str) -> dict[str, Any]:
    pynvml.nvmlInit()
    gpu = _Reader(lambda: pynvml.nvmlDeviceGetHandleByUUID(uuid))
    corrected = pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    volatile = pynvml.NVML_VOLATILE_ECC
    counters = {
        "corrected ECC errors": gpu.get("TotalEccErrors", corrected, volatile),
        "uncorrected ECC errors": gpu.get("TotalEccErrors", uncorrected, volatile),
        "remapped rows": gpu.get("RemappedRows", then=lambda rows: rows[0] + rows[1]),
        "PCIe replays": gpu.get("PcieReplayCounter"),
        "temperature, C": gpu.get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
        "power, W": gpu.get("PowerUsage", then=lambda mw: round(mw / 1000)),
        "power limit, W": gpu.get("EnforcedPowerLimit", then=lambda mw: round(mw / 1000)),
        "energy, J": gpu.get("TotalEnergyConsumption", then=lambda mj: round(mj / 1000)),
    }
    return {
        "counters": counters,
        "processes": gpu.get("ComputeRunningProcesses", then=lambda ps: [p.pid for p in ps]),
        "mig": gpu.get("MigMode", then=lambda modes: bool(modes[0])),
        "fault": gpu.fault,
    }
