"""What the kernel and the driver reported during a run, and whom each event is charged to."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_burnin.diagnosis.telemetry.kernel_events import judge_events
from pytest_burnin.formats.kernel_log import KernelEvent, KernelLog
from pytest_burnin.results.faults import Severity
from pytest_burnin.results.parts import THE_HOST, Part
from pytest_burnin.results.records import OfAPart

XIDS = "xid.events"

# By how the event's kind begins. The rest are the host's machine checks.
_GATES = {
    ("xid", "gpu_", "nvlink_", "driver_"): XIDS,
    ("sxid",): "sxid.events",
    ("pcie_",): "pcie.uncorrected",
    ("nic_", "drive_", "slot_", "iommu_", "device_", "processor_overheated"): "host.device_faults",
}


@dataclass(frozen=True)
class Charge(OfAPart):
    gate: str
    severity: Severity
    signature: str
    message: str
    uuid: str | None  # of the GPU, if it is one of ours
    part: Part = THE_HOST  # else the part, with no host yet
    foreign: bool = False  # of a GPU that this run does not test
    ends_the_load: bool = True


@dataclass
class RunEvents:
    """Passed from one agent of a run to the next, so that none forgets or counts twice."""

    boot: str | None = None
    began: int | None = None  # the sequence number of the kernel log's first record in the run
    read_to: int = -1
    log_problem: str | None = None  # why the log does not cover the whole run
    logged: list[KernelEvent] = field(default_factory=list)
    heard: list[KernelEvent] = field(default_factory=list)  # through NVML's events
    deaf: dict[str, str] = field(default_factory=dict)  # why not, by UUID
    unsampled: dict[str, str] = field(default_factory=dict)  # why samples have a gap, by UUID
    slowed: dict[str, float] = field(default_factory=dict)  # seconds, as in "brake <UUID>"
    rebooted: bool = False
    # Seconds since the boot, which place those two in the journal after a reboot.
    began_at: float | None = None
    read_at: float | None = None
    virtual_clock: float = 0  # the seconds of the run so far, on a simulated server

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> RunEvents:
        events = {key: [KernelEvent(**e) for e in data[key]] for key in ("logged", "heard")}
        return cls(**{**data, **events})

    def merged(self, later: RunEvents) -> RunEvents:
        goes_on = self.began is not None and self.boot == later.boot
        return replace(
            later,
            began_at=self.began_at if goes_on else later.began_at,
            virtual_clock=max(self.virtual_clock, later.virtual_clock),
            began=self.began if goes_on else later.began,
            read_to=max(self.read_to, later.read_to) if self.boot == later.boot else later.read_to,
            log_problem=self.log_problem or later.log_problem,
            rebooted=self.rebooted or later.rebooted,
            logged=_fullest([*self.logged, *later.logged]),
            heard=_fullest([*self.heard, *later.heard]),
            deaf={**self.deaf, **later.deaf},
            unsampled={**self.unsampled, **later.unsampled},
            slowed=self.slowed
            | {k: max(v, self.slowed.get(k, 0)) for k, v in later.slowed.items()},
        )

    def charges(self, gpus: Sequence[Mapping[str, Any]], foreign: Collection[str]) -> list[Charge]:
        """`foreign` holds the PCI addresses of the GPUs that are not under test."""
        in_the_log = {event.key for event in self.logged}
        events = [*self.logged, *(event for event in self.heard if event.key not in in_the_log)]
        owners = {
            address: gpu["uuid"]
            for gpu in gpus
            for address in (gpu.get("pci_port"), gpu["pci"], _slot(gpu["pci"] or ""))
            if address
        }
        not_ours = {*foreign, *map(_slot, foreign)}
        charges = []
        for event, severity, signature, noun, message in judge_events(events):
            if severity is None:
                continue
            address = None if noun == "host" else event.address
            charges.append(
                Charge(
                    _gate_of(event),
                    severity,
                    signature,
                    message,
                    owners.get(address or ""),
                    Part.at("", noun, address) if address else THE_HOST,
                    address in not_ours,
                )
            )
        return charges


def charges_in(log: str, gpus: Sequence[Mapping[str, Any]]) -> list[Charge]:
    parser = KernelLog()
    for line in log.splitlines():
        parser.feed(line)
    return RunEvents(logged=parser.events).charges(gpus, [])


def is_of_a_gpu(event: KernelEvent) -> bool:
    return _gate_of(event) == XIDS


def _gate_of(event: KernelEvent) -> str:
    gates = (gate for starts, gate in _GATES.items() if event.kind.startswith(starts))
    return next(gates, "host.machine_checks")


def _slot(address: str) -> str:
    """An Xid leaves out the function."""
    return address.partition(".")[0]


def _fullest(events: Iterable[KernelEvent]) -> list[KernelEvent]:
    kept: dict[object, KernelEvent] = {}
    for event in events:
        if event.key not in kept or event.lines > kept[event.key].lines:
            kept[event.key] = event
    return list(kept.values())
