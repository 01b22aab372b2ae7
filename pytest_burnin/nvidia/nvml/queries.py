"""Which GPUs there are, and a snapshot of one: its state, and its counters, which only rise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from pytest_burnin.diagnosis import permissions
from pytest_burnin.formats.pci import pci_address
from pytest_burnin.launch.protocols.probe import Gpus, GpuSnapshot
from pytest_burnin.nvidia.nvml import nvlink, sampler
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


_RECOVERY_ACTION = 230
_RESETS_OF_ONE_GPU = (1, 4, 6)  # the others, such as a reboot, are asked of every GPU
_RETIRED_PAGES = (29, 30, 31)  # for corrected errors, for uncorrected ones, and whether pending


def snapshot(identity: dict[str, Any]) -> GpuSnapshot:
    gpu = Reader.of(identity)
    state = {**_settings(gpu), **_memory_health(gpu), **nvlink.link_state(gpu)}
    state |= sampler.readings(gpu)
    counters = {**_counters(gpu), **nvlink.counters(gpu, state["nvlinks_up"] or [])}
    return {"counters": counters, "state": state, "unread": gpu.unread, "fault": gpu.fault}


def _thousandths(value: int) -> int:
    return round(value / 1000)


def _counters(gpu: Reader) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, kind in (("ecc_corrected", 0), ("ecc_uncorrected", 1)):
        for suffix, span in (("", pynvml.NVML_VOLATILE_ECC), ("_ever", pynvml.NVML_AGGREGATE_ECC)):
            found |= gpu.noted(name + suffix, gpu.get("TotalEccErrors", kind, span))
    found |= gpu.noted("pcie_replays", gpu.get("PcieReplayCounter"))
    found |= gpu.noted("energy_j", gpu.get("TotalEnergyConsumption", then=_thousandths))
    return found | sampler.slowdown_times(gpu)


def _settings(gpu: Reader) -> dict[str, Any]:
    calls: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "ecc_on": ("EccMode", lambda modes: bool(modes[0])),
        "ecc_on_after_reset": ("EccMode", lambda modes: bool(modes[1])),
        "mig_on": ("MigMode", lambda modes: bool(modes[0])),
        "mig_on_after_reset": ("MigMode", lambda modes: bool(modes[1])),
        "persistence_on": ("PersistenceMode", bool),
        "compute_mode": ("ComputeMode", int),
        "power_limit": ("EnforcedPowerLimit", _thousandths),
        "default_power_limit": ("PowerManagementDefaultLimit", _thousandths),
        "memory_bytes": ("MemoryInfo", lambda memory: memory.total),
        "processes": ("ComputeRunningProcesses", lambda found: [each.pid for each in found]),
    }
    found = {"fabric": nvlink.fabric(gpu)}
    for key, (name, then) in calls.items():
        found |= gpu.noted(key, gpu.get(name, then=then))
    return found


def _remapped_rows(gpu: Reader) -> Any:
    """Before Ampere a GPU retires pages instead, and only an Xid says that this failed."""
    rows = gpu.get("RemappedRows")
    if rows is None and (why := gpu.last_problem) == permissions.NOT_SUPPORTED:
        pages = gpu.fields(_RETIRED_PAGES)
        gpu.last_problem = why
        return None if None in pages else (*pages, False)
    return rows


def _memory_health(gpu: Reader) -> dict[str, Any]:
    """The flags have the names that `nvidia-smi -q -x` gives them."""
    rows = _remapped_rows(gpu)
    found = gpu.noted("remapped_rows", rows and rows[0] + rows[1])
    found |= gpu.noted("remapped_row_pending", rows and bool(rows[2]))
    found |= gpu.noted("remapped_row_failure", rows and bool(rows[3]))
    sram = gpu.fill("SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t")
    found |= gpu.noted("sram_threshold_exceeded", sram and bool(sram.bThresholdExceeded))
    repairs = gpu.get("RepairStatus")
    action = gpu.field(_RECOVERY_ACTION)
    return found | {
        "channel_repair_pending": repairs and bool(repairs[0]),
        "tpc_repair_pending": repairs and bool(repairs[1]),
        permissions.UNREPAIRABLE_FLAG: None,  # nvidia-smi is asked for it
        "reset_required": None if action is None else action in _RESETS_OF_ONE_GPU,
        "recovery_required": None if action is None else action not in (0, *_RESETS_OF_ONE_GPU),
    }
