"""Follows one GPU for a whole run. Holding it open also keeps its counters from clearing."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import pynvml

from pytest_burnin.diagnosis.tally import SAMPLES_FOR_EACH_COUNT
from pytest_burnin.probes.nvml import nvlink
from pytest_burnin.probes.nvml.reader import Reader

_MEMORY_TEMPERATURE, _INSTANT_POWER, _SHUTDOWN_OFFSET = 82, 186, 193
_IDLE, _SOFTWARE_THERMAL = 0x1, 0x20
_LOWEST_BELIEVABLE_SHUTDOWN = 70


def readings(gpu: Reader) -> dict[str, Any]:
    found = gpu.noted("temperature", gpu.get("Temperature", pynvml.NVML_TEMPERATURE_GPU))
    found |= gpu.noted("memory_temperature", gpu.field(_MEMORY_TEMPERATURE) or None)
    milliwatts = gpu.field(_INSTANT_POWER) or gpu.get("PowerUsage")
    found |= gpu.noted("power", milliwatts and round(milliwatts / 1000))
    found |= gpu.noted("clock", gpu.get("ClockInfo", pynvml.NVML_CLOCK_SM))
    reasons = gpu.get("CurrentClocksEventReasons")
    reasons = gpu.get("CurrentClocksThrottleReasons") if reasons is None else reasons
    if reasons and reasons & _IDLE:  # software holds nothing back on a GPU that has no work
        reasons &= ~_SOFTWARE_THERMAL
    found |= gpu.noted("clock_reasons", reasons)
    found |= gpu.noted("pcie_width", gpu.get("CurrPcieLinkWidth"))
    return found | gpu.noted("pcie_generation", gpu.get("CurrPcieLinkGeneration"))


def _degrees_to_shutdown(gpu: Reader, temperature: int | None) -> int | None:
    """From Ada on, the threshold is a small negative offset from the margin's zero."""
    margin, offset = gpu.get("MarginTemperature"), gpu.field(_SHUTDOWN_OFFSET)
    if margin is not None and offset is not None and -30 < offset < 0:
        return int(margin - offset)
    threshold = gpu.get("TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN)
    if temperature is None or (threshold or 0) < _LOWEST_BELIEVABLE_SHUTDOWN:
        return None
    return int(threshold - temperature)


def _listen_for_xids(gpu: Reader) -> Any:
    def register() -> Any:
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(gpu.handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    return gpu.handle and gpu.call(register)


def try_listening(identity: dict[str, Any]) -> dict[str, Any]:
    gpu = Reader.of(identity)
    return {"deaf": None if _listen_for_xids(gpu) else gpu.last_problem}


def follow(identity: dict[str, Any], interval: float) -> Iterator[dict[str, Any]]:
    gpu = Reader.of(identity)
    events = _listen_for_xids(gpu)
    if not events:
        yield {"event": "deaf", "reason": gpu.last_problem}
    for count in itertools.count():
        if count % SAMPLES_FOR_EACH_COUNT == 0:
            counters = {"pcie_replays": gpu.get("PcieReplayCounter")}
            counters |= nvlink.counters(gpu, nvlink.links_up(gpu))
            yield {"event": "counters", "at": time.monotonic(), "counters": counters}
        at, sample = time.monotonic(), readings(gpu)
        sample["to_shutdown"] = _degrees_to_shutdown(gpu, sample["temperature"])
        sample["ecc_uncorrected"] = gpu.get("TotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC)
        sample["ecc_corrected"] = gpu.get("TotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC)
        yield {"event": "sample", "at": at, "sample": sample, "fault": gpu.fault}
        due = max(at + interval, time.monotonic() + interval / 4)
        while events and (left := due - time.monotonic()) > 0:
            try:
                xid = pynvml.nvmlEventSetWait_v2(events, int(left * 1000) + 1)
                yield {"event": "xid", "code": xid.eventData}
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    events = None
                    yield {"event": "deaf", "reason": f"the driver answered {error}"}
        time.sleep(max(0, due - time.monotonic()))
