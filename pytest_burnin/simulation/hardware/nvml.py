"""What the NVML probes would read from a simulated GPU."""

from __future__ import annotations

from pytest_burnin.diagnosis.permissions import NOT_SUPPORTED
from pytest_burnin.diagnosis.telemetry.counter_deltas import MINUTE, SECOND
from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.probe import GpuSnapshot, Sample
from pytest_burnin.simulation.hardware.gpu import DRAW_AT_THE_CAP, FULL_WIDTH, IDLE, SimulatedGpu

_IDLE, _POWER_CAP, _SOFTWARE_THERMAL, _BRAKE = 0x1, 0x4, 0x20, 0x88
_MEMORY_DEGREES_ABOVE_THE_CORE = 6
_ODD_VBIOS_BUILD = "61"
_CAPPED_SHARE = 0.8
_HEALTHY, _DEGRADED = 0b10101010, 0b10101001
_FAULTY_NVLINK = 3
_CLEAR_FLAGS = (
    "mig_on",
    "mig_on_after_reset",
    "channel_repair_pending",
    "tpc_repair_pending",
    "unrepairable_memory",
    "reset_required",
    "recovery_required",
)
_HAS_FALLEN_OFF = "the driver says that it has fallen off the bus"


def vbios(gpu: SimulatedGpu) -> str:
    parts = gpu.system.vbios.split(".")
    if gpu.has("odd_firmware"):
        parts[2] = _ODD_VBIOS_BUILD
    return ".".join(parts)


def identity(gpu: SimulatedGpu, index: int, numa_nodes: dict[int, list[int]]) -> Message:
    system = gpu.system
    node = gpu.slot * len(numa_nodes) // len(system.modules)
    domain, bus, _ = gpu.pci.split(":")
    port = f"{domain}:{int(bus, 16) - 1:02x}:00.0"
    link = {"max_generation": system.pcie_generation, "max_width": FULL_WIDTH}
    link |= {"generation": gpu.pcie_generation, "width": gpu.pcie_width}
    return {
        "kind": "gpu",
        "index": index,
        "uuid": gpu.uuid,
        "name": system.gpu_name,
        "serial": gpu.serial,
        "module": gpu.module,
        "pci": gpu.pci,
        "pci_id": system.pci_id,
        "pci_port": port,
        "pcie_path": [{"address": address, **link} for address in (gpu.pci, port)],
        "c2c": bool(system.rack_speed),
        "passed_through": False,
        "vbios": vbios(gpu),
        "inforom": "G520.0200.00.05",
        "capability": list(system.capability),
        "nvlinks": len(gpu.nvlinks_up),
        "fabric": system.registers_with_the_fabric,
        "numa_node": node,
        "cpus": numa_nodes[node],
        "fault": fault(gpu),
    }


def fault(gpu: SimulatedGpu) -> Message | None:
    if gpu.has("off_the_bus"):
        return {"severity": "fail", "signature": "gpu.lost", "message": _HAS_FALLEN_OFF}
    return None


def readings(gpu: SimulatedGpu) -> Message:
    system, jitter = gpu.system, gpu.chance.jitter
    temperature = gpu.temperature + jitter(0.5)
    clock, reasons = system.top_clock * gpu.throttle, 0
    if gpu.draw >= DRAW_AT_THE_CAP:
        clock, reasons = system.loaded_clock * gpu.compute_pace + jitter(15), _POWER_CAP
    if gpu.draw <= IDLE:
        reasons = _IDLE
    elif gpu.is_braked:
        reasons = _BRAKE
    elif gpu.excess_heat:
        reasons = _SOFTWARE_THERMAL
    above_the_core = _MEMORY_DEGREES_ABOVE_THE_CORE + gpu.size_of("hot_memory")
    return {
        "temperature": round(temperature),
        "memory_temperature": round(temperature + above_the_core * gpu.draw),
        "power": round(gpu.watts * (1 + jitter(0.01))),
        "clock": round(clock),
        "clock_reasons": reasons,
        "pcie_width": gpu.pcie_width,
        "pcie_generation": gpu.pcie_generation,
    }


def sample(gpu: SimulatedGpu) -> Sample:
    found = readings(gpu)
    found["to_shutdown"] = gpu.system.shutdown - found["temperature"]
    found["ecc_uncorrected"] = gpu.count_of("uncorrected_ecc")
    found["ecc_corrected"] = gpu.count_of("corrected_ecc")
    if lost := fault(gpu):
        found = dict.fromkeys(found)
    return {"event": "sample", "at": gpu.clock.monotonic(), "values": found, "fault": lost}


def snapshot(gpu: SimulatedGpu) -> GpuSnapshot:
    state, counters = _state(gpu), _counters(gpu)
    if lost := fault(gpu):
        state, counters = dict.fromkeys(state), dict.fromkeys(counters)
    why = _HAS_FALLEN_OFF if lost else NOT_SUPPORTED
    unread = {key: why for key, value in {**state, **counters}.items() if value is None}
    return {"counters": counters, "state": state, "unread": unread, "fault": lost}


def _fabric(gpu: SimulatedGpu) -> Message | None:
    if not gpu.system.registers_with_the_fabric:
        return None
    domain = {"cluster": gpu.rack.encode().hex(), "clique": 1} if gpu.system.rack_speed else {}
    health = _DEGRADED if gpu.has("degraded_fabric") else _HEALTHY
    return {"state": 3, "status": 0, "health": health, **domain}


def _state(gpu: SimulatedGpu) -> Message:
    system, errors = gpu.system, gpu.count_of("uncorrected_ecc")
    return {
        "fabric": _fabric(gpu),
        "ecc_on": not gpu.has("ecc_off"),
        "ecc_on_after_reset": not gpu.has("ecc_off"),
        "power_limit": round(system.power_limit * _CAPPED_SHARE ** gpu.has("power_capped")),
        "default_power_limit": system.power_limit,
        "memory_bytes": system.memory_mib * 2**20,
        "persistence_on": True,
        "compute_mode": 0,
        "processes": [],
        "remapped_rows": errors + gpu.count_of("remapped_rows"),
        "remapped_row_pending": bool(errors),
        "remapped_row_failure": gpu.has("failed_remap"),
        "sram_threshold_exceeded": gpu.has("sram_errors"),
        **dict.fromkeys(_CLEAR_FLAGS, False),
        "nvlinks_up": list(gpu.nvlinks_up),
        "nvlink_speed": system.nvlink_speed,
        "nvlink_bit_error_rate": 0.0 if system.is_blackwell else None,
        **readings(gpu),
    }


def _counters(gpu: SimulatedGpu) -> Message:
    corrected, uncorrected = gpu.count_of("corrected_ecc"), gpu.count_of("uncorrected_ecc")
    kinds = ["corrected", "replays", "flaps", *(["uncorrected"] if gpu.system.is_blackwell else [])]
    links = {f"nvlink_{kind}.{link}": 0 for link in gpu.nvlinks_up for kind in kinds}
    if _FAULTY_NVLINK in gpu.nvlinks_up:
        links[f"nvlink_corrected.{_FAULTY_NVLINK}"] = gpu.accrued("nvlink_errors", SECOND)
        links[f"nvlink_replays.{_FAULTY_NVLINK}"] = gpu.count_of("nvlink_replay")
        links[f"nvlink_flaps.{_FAULTY_NVLINK}"] = gpu.count_of("nvlink_flap")
    return {
        "ecc_corrected": corrected,
        "ecc_corrected_ever": corrected,
        "ecc_uncorrected": uncorrected,
        "ecc_uncorrected_ever": uncorrected + gpu.count_of("past_ecc"),
        "pcie_replays": gpu.accrued("pcie_replays", MINUTE),
        **links,
    }
