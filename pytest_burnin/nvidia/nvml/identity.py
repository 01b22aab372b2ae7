"""Which GPUs there are."""

from __future__ import annotations

from typing import Any

import pynvml

from pytest_burnin.formats.pci import pci_address
from pytest_burnin.launch.protocols.probe import Gpus
from pytest_burnin.nvidia.nvml import nvlink
from pytest_burnin.nvidia.nvml.reader import Reader, text
from pytest_burnin.probes import host

_PASSED_THROUGH = 1  # to a virtual machine


def _identity(index: int) -> dict[str, Any]:
    gpu = Reader(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
    pci = gpu.get("PciInfo")
    address = pci and pci_address(text(pci.busId))
    numa_node, cpus = host.locality(address) if address else (None, [])
    identity = {
        "kind": "gpu",
        "index": index,
        "uuid": gpu.get("UUID", then=text) or f"unknown-{index}",
        "name": gpu.get("Name", then=text),
        "serial": gpu.get("Serial", then=text),
        "module": gpu.get("ModuleId") or None,
        "pci": address,
        "pci_id": pci and f"{pci.pciDeviceId & 0xFFFF:04x}:{pci.pciDeviceId >> 16:04x}",
        "pci_port": address and host.port_above(address),
        "pcie_path": host.pcie_path(address) if address else [],
        "c2c": bool(gpu.get("C2cModeInfoV1", then=lambda mode: mode.isC2cEnabled)),
        "passed_through": gpu.get("VirtualizationMode") == _PASSED_THROUGH,
        "vbios": gpu.get("VbiosVersion", then=text),
        "inforom": gpu.get("InforomImageVersion", then=text),
        "capability": gpu.get("CudaComputeCapability", then=list),
        "nvlinks": len(nvlink.links_up(gpu)),
        "fabric": bool(nvlink.fabric(gpu)),
        "numa_node": numa_node,
        "cpus": cpus,
    }
    return {**identity, "fault": gpu.fault}


def discover() -> Gpus:
    try:
        pynvml.nvmlInit()
        gpus = [_identity(index) for index in range(pynvml.nvmlDeviceGetCount())]
        modules = [gpu["module"] for gpu in gpus]
        for gpu in gpus:
            if modules.count(gpu["module"]) > 1:  # every L40S or T4 card says 1
                gpu["module"] = None
        return {"gpus": gpus, "driver": text(pynvml.nvmlSystemGetDriverVersion())}
    except pynvml.NVMLError as error:
        return {"gpus": [], "driver_error": str(error)}
