"""Attaches what the watch saw."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import Period, Snapshot
from pytest_burnin.results.evidence import TELEMETRY_SUFFIX, Evidence
from pytest_burnin.results.parts import device_name

VITALS = ("temperature", "memory_temperature", "power", "clock", "clock_reasons")


def attach_period(
    evidence: Evidence, name: str, period: Period, devices: Mapping[str, Message]
) -> None:
    """`devices` are identities, by UUID."""
    rows = [
        {**row, "device": device_name(devices[row["device"]])}
        for row in period["telemetry"]
        if row["device"] in devices
    ]
    if rows:
        evidence.table(name + TELEMETRY_SUFFIX, rows)
    evidence.text(f"{name}-kernel.log", period["kernel_log"])


def attach_counters(
    evidence: Evidence,
    name: str,
    before: Snapshot,
    after: Snapshot | None,
    devices: Mapping[str, Message],
) -> None:
    evidence.table(f"{name}-counters", CounterRows(before, after, devices))


@dataclass(frozen=True)
class CounterRows:
    """Hundreds for each server. They never change, so they can wait until somebody needs them."""

    before: Snapshot
    after: Snapshot | None
    devices: Mapping[str, Message]

    def __iter__(self) -> Iterator[dict[str, object]]:
        before, after = self.before, self.after
        yield from _rows("host", before["host"], after and after["host"])
        for uuid, state in before["gpus"].items():
            yield from _rows(device_name(self.devices[uuid]), state, after and after["gpus"][uuid])


def _rows(
    part: str, before: Mapping[str, Any], after: Mapping[str, Any] | None
) -> list[dict[str, object]]:
    first, last = _values(before), _values(after) if after else None

    def shown(values: Message | None, name: str) -> object:
        if values is None:
            return "cut short"
        return "not readable" if values.get(name) is None else values[name]

    return [
        {"part": part, "counter": name, "before": shown(first, name), "after": shown(last, name)}
        for name in {**first, **(last or {})}
        # A host has hundreds of PCI devices and DIMMs.
        if part != "host" or "." not in name or first.get(name) or (last or {}).get(name)
    ]


def _values(part: Mapping[str, Any]) -> Message:
    return {**part["counters"], **part["state"]}
