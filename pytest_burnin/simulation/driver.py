"""What the NVML probes would read from a modelled GPU.

Counters follow from the time alone, so they agree between the agents of one run.
"""

from __future__ import annotations

from pytest_burnin.diagnosis.readability import NOT_SUPPORTED
from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.gpu import IDLE, ModelledGpu

_IDLE, _POWER_CAP, _SOFTWARE_THERMAL, _BRAKE = 0x1, 0x4, 0x20, 0x88
_DRAW_AT_THE_CAP = 0.95
_MEMORY_DEGREES_ABOVE_THE_CORE = 6
_ODD_VBIOS_BUILD = "61"
_HEALTHY_FABRIC: Message = {"state": 3, "status": 0, "health": 0b10101010}
_CLEAR_FLAGS = (
    "mig_on",
    "mig_on_after_reset",
    "remapped_row_failure",
    "sram_threshold_exceeded",
    "channel_repair_pending",
    "tpc_repair_pending",
    "reset_required",
    "recovery_required",
)
_HAS_FALLEN_OFF = "the driver says that it has fallen off the bus"


def vbios(gpu: ModelledGpu) -> str:
    parts = gpu.system.vbios.split(".")
    if gpu.has("odd_firmware"):
        parts[2] = _ODD_VBIOS_BUILD
    return ".".join(parts)


def identity(gpu: ModelledGpu, index: int, numa_nodes: dict[int, list[int]]) -> Message:
    system = gpu.system
    node = gpu.slot * len(numa_nodes) // len(system.modules)
    domain, bus, _ = gpu.pci.split(":")
    return {
        "kind": "gpu",
        "index": index,
        "uuid": gpu.uuid,
        "name": system.gpu_name,
        "serial": gpu.serial,
        "module": gpu.module,
        "pci": gpu.pci,
        "pci_id": system.pci_id,
        "pci_port": f"{domain}:{int(bus, 16) - 1:02x}:00.0",
        "vbios": vbios(gpu),
        "inforom": "G520.0200.00.05",
        "capability": list(system.capability),
        "nvlinks": len(gpu.nvlinks_up),
        "fabric": system.registers_with_the_fabric,
        "numa_node": node,
        "cpus": numa_nodes[node],
        "fault": fault(gpu),
    }


def fault(gpu: ModelledGpu) -> Message | None:
    if gpu.planted and gpu.has("off_the_bus"):
        return {"severity": "fail", "signature": "gpu.lost", "message": _HAS_FALLEN_OFF}
    return None


def readings(gpu: ModelledGpu) -> Message:
    system, jitter = gpu.system, gpu.chance.jitter
    temperature = gpu.temperature + jitter(0.5)
    clock, reasons = system.top_clock * gpu.throttle, 0
    if gpu.draw >= _DRAW_AT_THE_CAP:
        clock, reasons = system.loaded_clock * gpu.compute_pace + jitter(15), _POWER_CAP
    if gpu.draw <= IDLE:
        reasons = _IDLE
    elif gpu.is_braked:
        reasons = _BRAKE
    elif gpu.excess_heat:
        reasons = _SOFTWARE_THERMAL
    return {
        "temperature": round(temperature),
        "memory_temperature": round(temperature + _MEMORY_DEGREES_ABOVE_THE_CORE * gpu.draw),
        "power": round(gpu.watts * (1 + jitter(0.01))),
        "clock": round(clock),
        "clock_reasons": reasons,
        "pcie_width": gpu.pcie_width,
        "pcie_generation": system.pcie_generation,
    }


def sample(gpu: ModelledGpu) -> Message:
    """As the sampler sends it."""
    found = readings(gpu)
    found["to_shutdown"] = gpu.system.shutdown - found["temperature"]
    found["ecc_uncorrected"], found["ecc_corrected"] = _uncorrected_errors(gpu), 0
    if lost := fault(gpu):
        found = dict.fromkeys(found)
    return {"event": "sample", "at": gpu.clock.monotonic(), "sample": found, "fault": lost}


def snapshot(gpu: ModelledGpu) -> Message:
    state, counters = _state(gpu), _counters(gpu)
    if lost := fault(gpu):
        state, counters = dict.fromkeys(state), dict.fromkeys(counters)
    why = _HAS_FALLEN_OFF if lost else NOT_SUPPORTED
    unread = {key: why for key, value in {**state, **counters}.items() if value is None}
    return {"counters": counters, "state": state, "unread": unread, "fault": lost}


def _uncorrected_errors(gpu: ModelledGpu) -> int:
    return sum(p.fault == "uncorrected_ecc" and p.at <= gpu.clock.elapsed for p in gpu.planted)


def _state(gpu: ModelledGpu) -> Message:
    system, errors = gpu.system, _uncorrected_errors(gpu)
    domain = {"cluster": gpu.rack.encode().hex(), "clique": 1} if system.rack_speed else {}
    return {
        "fabric": _HEALTHY_FABRIC | domain if system.registers_with_the_fabric else None,
        "ecc_on": True,
        "ecc_on_after_reset": True,
        "power_limit": system.power_limit,
        "default_power_limit": system.power_limit,
        "memory_bytes": system.memory_mib * 2**20,
        "processes": [],
        "remapped_rows": errors,
        "remapped_row_pending": bool(errors),
        **dict.fromkeys(_CLEAR_FLAGS, False),
        "nvlinks_up": list(gpu.nvlinks_up),
        "nvlink_speed": system.nvlink_speed,
        "nvlink_bit_error_rate": 0.0 if system.is_blackwell else None,
        **readings(gpu),
    }


def _counters(gpu: ModelledGpu) -> Message:
    errors, now = _uncorrected_errors(gpu), gpu.clock.elapsed
    replays = (p.size * max(0, now - p.at) / 60 for p in gpu.planted if p.fault == "pcie_replays")
    kinds = ["corrected", "flaps", *["uncorrected"] * gpu.system.is_blackwell]
    return {
        "ecc_corrected": 0,
        "ecc_corrected_ever": 0,
        "ecc_uncorrected": errors,
        "ecc_uncorrected_ever": errors,
        "pcie_replays": int(sum(replays)),
        **{f"nvlink_{kind}.{link}": 0 for link in gpu.nvlinks_up for kind in kinds},
    }
