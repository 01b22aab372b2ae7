"""What the run did to the error counters and the kernel log."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pytest_burnin.diagnosis import readability
from pytest_burnin.diagnosis.link_faults import link_faults
from pytest_burnin.diagnosis.tally import HOST, HOUR, MINUTE, SECOND, Counter
from pytest_burnin.diagnosis.telemetry import SLOWDOWNS
from pytest_burnin.diagnosis.watched import SLOWDOWN_TIMES
from pytest_burnin.diagnosis.wording import brief_duration, counted, number
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu
from pytest_burnin.targets.identity import device_name
from pytest_burnin.targets.look import REMAP_FLAGS, SRAM_FLAG, Look
from pytest_burnin.targets.shared_faults import COOLING, SUPPLIES, SWITCHES, as_one_if_shared

_WAS_RESET = Unmeasured(
    "its counters were cleared during the run, by a GPU reset or a driver reload, so errors may "
    "be missing; run again, with persistence mode on"
)
_Counters = dict[str, Counter]


class Closing:
    def __init__(self, gpus: Gpus) -> None:
        self._watch = watch = gpus.access.watch
        self._host = gpus.access.connection.host
        if not watch.history.tally.parts:
            Look(gpus)
        self._look = Look(gpus, history_as="run")
        self._tally, self._events = watch.history.tally, watch.history.events
        self._attach_counters(gpus)

    @property
    def followed_a_load(self) -> bool:
        return self._tally.loads > 0

    def notes_on_the_log(self) -> list[str]:
        notes = [
            f"before the run, and not charged to it: {self._watch.finding_for(charge).message}"
            for charge in self._watch.earlier
        ]
        notes += [
            f"of a GPU that was not under test: {charge.part}: {charge.message}"
            for charge in self._watch.charges()
            if charge.foreign
        ]
        if problem := self._events.log_problem:
            notes.append(f"judged by NVML's events and the counters, because {problem}")
        return notes

    @property
    def xids(self) -> dict[Any, Any]:
        found, problem = self._logged("xid.events"), self._events.log_problem
        readings: dict[Any, Any] = {}
        for gpu, state in self._look.states.items():
            deaf = self._events.deaf.get(gpu.uuid)
            if findings := found.pop(self._part(gpu), None):
                readings[gpu] = self._never_tolerated(gpu, findings) or _counted(findings)
            elif problem and deaf and not isinstance(state, Fault):
                readings[gpu] = Unmeasured(f"{problem}; nor are there NVML events ({deaf})")
            else:
                readings[gpu] = state if isinstance(state, Fault) else 0
        return readings | {part: _counted(findings) for part, findings in found.items()}

    @property
    def sxids(self) -> dict[Any, Any]:
        found = self._logged("sxid.events")
        if not found:
            self._look.require_nvlinks()
        return self._or_zero(found, has_counters=False)

    @property
    def device_faults(self) -> dict[Any, Any]:
        found = self._logged("host.device_faults")
        for part, counter in self._tally.of_kind(HOST, "present").items():
            if not counter.current:
                found[part].append(Finding("fail", "host.part_vanished", "it vanished in the run"))
        return self._or_zero(found, has_counters=False)

    def slowdown(self, kind: str) -> Any:
        """Seconds of `thermal` or `brake` slowdown under any load, or none."""

        def read(found: Message) -> Reading | Unmeasured:
            uuid = found["uuid"]
            if (sampled := self._events.slowed.get(f"{kind} {uuid}")) is None:
                return Unmeasured(found["unread"].get("clock_reasons", "it was never sampled"))
            totals = (self._tally.parts[uuid].get(name) for name in SLOWDOWN_TIMES[kind])
            seconds = max([sampled, *(total.rise for total in totals if total)])
            return Reading(
                seconds, SLOWDOWNS[kind][1].format(f"{brief_duration(seconds)} of the run")
            )

        return as_one_if_shared(
            self._look.states.map(read), SUPPLIES if kind == "brake" else COOLING
        )

    @property
    def machine_checks(self) -> dict[Any, Any]:
        found = self._logged("host.machine_checks")
        exceptions = self._tally.of_kind(HOST, "machine_checks")
        self._add_rises(found, exceptions, "host.machine_check", "machine check exception")
        dimms = self._tally.of_kind(HOST, "edac_uncorrected")
        self._add_rises(found, dimms, "host.memory_uncorrected", "uncorrected memory error")
        return self._or_zero(found, has_counters=bool(exceptions))

    @property
    def pcie_uncorrected(self) -> dict[Any, Any]:
        found, devices = self._logged("pcie.uncorrected"), self._aer("aer_uncorrected")
        self._add_rises(found, devices, "pcie.uncorrected", "uncorrected PCIe error")
        return self._or_zero(found, has_counters=bool(devices))

    @property
    def pcie_corrected(self) -> dict[Any, Any] | Unmeasured:
        rates = _hourly(self._aer("aer_corrected"), "corrected PCIe error")
        return rates or Unmeasured(readability.NO_AER)

    @property
    def memory_corrected(self) -> dict[Any, Any] | Unmeasured:
        rates = _hourly(self._tally.of_kind(HOST, "edac_corrected"), "corrected memory error")
        return rates or Unmeasured(readability.NO_EDAC)

    def ecc(self, kind: str) -> PerGpu[Any]:
        """`kind` is `corrected` or `uncorrected`."""

        def read(gpu: Gpu, counters: _Counters) -> Reading:
            ever = self._tally.of_kind(gpu.uuid, f"ecc_{kind}_ever")  # which no reset clears
            rise = int(max(counter.rise for counter in (*counters.values(), *ever.values())))
            return Reading(rise, f"{counted(rise, f'{kind} ECC error')} during the run")

        return self._each_gpu(f"ecc_{kind}", read, any_is_a_fault=True)

    @property
    def remap_flags(self) -> PerGpu[Any]:
        return self._look.flags(*REMAP_FLAGS)

    @property
    def sram_flag(self) -> PerGpu[Any]:
        return self._look.flags(SRAM_FLAG)

    @property
    def pcie_replays(self) -> PerGpu[Any]:
        return self._each_gpu("pcie_replays", lambda _, counters: counters[""].rate(MINUTE))

    @property
    def nvlink_corrected(self) -> PerGpu[Any]:
        def read(_: Gpu, links: _Counters) -> Reading:
            rate, link = max((counter.rate(SECOND), link) for link, counter in links.items())
            return Reading(rate, f"NVLink {link} corrected {number(rate)} errors a second")

        self._look.require_nvlinks()
        return self._each_gpu("nvlink_corrected", read)

    @property
    def nvlink_bit_error_rate(self) -> PerGpu[Any]:
        self._look.require_nvlinks()
        return self._look.each("nvlink_bit_error_rate")

    @property
    def nvlink_faults(self) -> Any:
        self._look.require_nvlinks()

        def read(gpu: Gpu, flaps: _Counters) -> Reading:
            state = self._look.snapshot["gpus"][gpu.uuid]["state"]
            errors = self._tally.of_kind(gpu.uuid, "nvlink_uncorrected")
            return _counted(link_faults(state, flaps, errors, self._look.a_gpu_is_broken))

        faults = self._each_gpu("nvlink_flaps", read, True, also="nvlink_uncorrected")
        return as_one_if_shared(faults, SWITCHES)

    def _each_gpu(
        self,
        kind: str,
        read: Callable[[Gpu, _Counters], Any],
        any_is_a_fault: bool = False,
        also: str = "",
    ) -> PerGpu[Any]:
        """`read` of each GPU's counters, unless they do not span the run and show no fault.

        Counters of the kind `also` must span it too, where the GPU has them.
        """
        readings: PerGpu[Any] = PerGpu(self._look.states)
        for gpu, state in self._look.states.without_faults().items():
            counters = self._tally.of_kind(gpu.uuid, kind)
            readings[gpu] = reading = read(gpu, counters) if counters else Reading(0)
            if any_is_a_fault and reading.value:
                continue
            needed = [*counters.values(), *self._tally.of_kind(gpu.uuid, also).values()]
            whys = [
                why for name, why in state["unread"].items() if name.split(".")[0] in (kind, also)
            ]
            if self._tally.was_reset(gpu.uuid):
                readings[gpu] = _WAS_RESET
            elif whys or not counters or not all(c.current and c.readings > 1 for c in needed):
                readings[gpu] = Unmeasured([*whys, "it could not be read throughout the run"][0])
        return readings

    @staticmethod
    def _never_tolerated(gpu: Gpu, xids: Sequence[Finding]) -> Fault | None:
        """An allowance is for the Xids that an application can cause."""
        if all(xid.severity != "fail" for xid in xids):
            return None
        return Fault.of([replace(x, message=f"{gpu}: {x.message}", parts=[str(gpu)]) for x in xids])

    def _part(self, gpu: Gpu) -> str:
        return str(gpu).removeprefix(f"{self._host} ")

    def _logged(self, gate: str) -> dict[Any, list[Finding]]:
        """By part, where None is the host."""
        gpus = {gpu.uuid: self._part(gpu) for gpu in self._look.states}
        found = defaultdict(list)
        for charge in self._watch.charges():
            if charge.gate == gate and not charge.foreign:
                finding = Finding(charge.severity, charge.signature, charge.message)
                found[gpus.get(charge.uuid or "") or charge.part or None].append(finding)
        return found

    def _aer(self, kind: str) -> _Counters:
        """A GPU answers for both ends of its link."""
        owners = {
            self._watch.gpus[gpu.uuid][key]: self._part(gpu)
            for gpu in self._look.states
            for key in ("pci_port", "pci")
        }
        by_rise = sorted(self._tally.of_kind(HOST, kind).items(), key=lambda item: item[1].rise)
        return {owners.get(address, f"PCI device {address}"): c for address, c in by_rise}

    @staticmethod
    def _add_rises(
        found: dict[Any, list[Finding]], counters: _Counters, signature: str, noun: str
    ) -> None:
        for part, counter in counters.items():
            logged = any(finding.signature == signature for finding in found.get(part or None, ()))
            if counter.rise and not logged:
                message = f"{counted(int(counter.rise), noun)} during the run"
                found[part or None].append(Finding("fail", signature, message))

    def _or_zero(self, found: dict[Any, list[Finding]], has_counters: bool) -> dict[Any, Any]:
        if found:
            return {part: _counted(findings) for part, findings in found.items()}
        problem = None if has_counters else self._events.log_problem
        return {None: Unmeasured(problem) if problem else 0}

    def _attach_counters(self, gpus: Gpus) -> None:
        rows = [
            {
                "part": device_name(self._watch.gpus[part]) if part in self._watch.gpus else part,
                "counter": name,
                "before": counter.first,
                "after": counter.last if counter.current else "not readable",
                "rise": counter.rise,
            }
            for part, counters in self._tally.parts.items()
            for name, counter in counters.items()
            if part != HOST or "." not in name or counter.last
        ]
        if rows:
            gpus.access.observer.evidence.table("run-counters", rows)


def _counted(findings: Sequence[Finding]) -> Reading:
    return Reading(len(findings), findings=tuple(findings))


def _hourly(counters: _Counters, noun: str) -> dict[Any, Any]:
    """Each part that counted any; else one zero, if there are counters at all."""
    rates: dict[Any, Any] = {
        part: Reading(
            c.rate(HOUR), f"{counted(int(c.rise), noun)}, up to {number(c.rate(HOUR))} an hour"
        )
        for part, c in counters.items()
        if c.rise
    }
    return rates or ({None: 0} if counters else {})
