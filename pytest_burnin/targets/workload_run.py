"""Runs one workload on some devices, and turns what comes back into values, faults and evidence."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_burnin.diagnosis.crashes import crash_cause
from pytest_burnin.diagnosis.crashes.ending import Ending
from pytest_burnin.diagnosis.telemetry.hardware_events import Charge
from pytest_burnin.diagnosis.telemetry.load_telemetry import Telemetry
from pytest_burnin.diagnosis.telemetry.series import Summary
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.targets import server
from pytest_burnin.targets.barrier import Crew
from pytest_burnin.targets.crash_attribution import Coupling, LoadFaults
from pytest_burnin.targets.identity import describe_device, device_name
from pytest_burnin.targets.monitor_evidence import VITALS, attach_counters, attach_period
from pytest_burnin.targets.server import Access

Workload = Callable[..., Any] | str

SET_UP_SECONDS = 600.0  # what a shipped workload may take beyond its load

_START_SECONDS = 300.0  # importing torch from a network file system is slow


def _address(workload: Workload) -> Message:
    if isinstance(workload, str):
        module, colon, name = workload.partition(":")
        if not colon:
            raise ValueError(f"{workload!r} is not of the form 'module:function'")
        return {"module": module, "name": name, "file": None, "path": sys.path}
    name = getattr(workload, "__qualname__", "")
    if not name.isidentifier():
        raise TypeError(f"a workload must be a top-level function, and {workload!r} is not")
    file = inspect.getfile(inspect.unwrap(workload))
    return {"module": workload.__module__, "name": name, "file": file, "path": sys.path}


class Load:
    """Devices are identities, as the agent found them, and results are keyed by UUID."""

    def __init__(
        self,
        access: Access,
        devices: Sequence[Message],
        workload: Workload,
        timeout: float,
        hang_after: float | None,
        coupling: Coupling,
        crew: Crew | None = None,
    ) -> None:
        self._access = access
        self._crew = crew
        self._devices = {device["uuid"]: device for device in devices}
        self._address = _address(workload)
        self._terms: Message = {
            "timeout": timeout,
            "hang_after": hang_after,
            "together": coupling is not Coupling.APART,
        }
        if crew:
            self._terms |= crew.orders_for(access.connection.host)
        if access.sent:
            is_shipped = self._address["module"].startswith("pytest_burnin.")
            self._address["path"] = [] if is_shipped else access.sent.import_path
            self._terms["parcel"] = "" if is_shipped else access.sent.parcel
        self._faults = LoadFaults(access, self._devices, coupling, hang_after or timeout)
        self._values: dict[str, Any] = {}
        self._ended: set[str] = set()
        self._status: dict[str, str] = {}
        self._stages: dict[str, dict[str, Any]] = {uuid: {} for uuid in self._devices}
        self._seen: Message = {}  # the evidence so far, and then the reply

    def run(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A value or a `Fault` for each device."""
        try:
            json.dumps(arguments)
        except TypeError as error:
            raise TypeError(f"a workload's arguments must be JSON: {error}") from None
        access, faults = self._access, self._faults
        for uuid, device in self._devices.items():
            if device.get("fault"):
                faults.blame(uuid, Finding(**device["fault"]))
        power_gate = access.profile.gates.get("setting.power_limit")
        request = {
            **self._terms,
            "devices": [d for uuid, d in self._devices.items() if uuid not in faults.findings],
            "workload": self._address,
            "arguments": arguments,
            "seed": access.seed,
            "start_timeout": _START_SECONDS,
            "probe_timeout": server.PROBE_SECONDS,
            "power_limit": access.device.power_limit,
            "holds_power_limit": bool(power_gate and not power_gate.waived),
        }
        try:
            self._seen = reply = access.connection.call("load", request, self._on_event)
            kinds = {self._devices[uuid]["kind"] for uuid in self._ended}
            access.watch.history.tally.loads += access.device.kind in kinds
            access.watch.absorb(reply, reply["before"], reply["after"])
            self._weigh_snapshots(reply)
            faults.settle()
        finally:  # Ctrl-C after a fault must still leave its logs
            if self._seen:
                self._attach_evidence()
        return {uuid: self._result(uuid) for uuid in self._devices}

    def telemetry(self, uuid: str) -> Telemetry:
        nothing: Message = {"counters": {}, "state": {}, "unread": {}}
        before, after = (
            self._seen[when]["gpus"].get(uuid, nothing) for when in ("before", "after")
        )
        return Telemetry(Summary(**self._seen["summaries"].get(uuid, {})), before, after)

    def _result(self, uuid: str) -> Any:
        if uuid not in self._faults.findings:
            return self._values[uuid]
        fault = Fault.of([self._faults.findings[uuid]])
        if uuid not in self._values:
            fault.finished = self._stages[uuid]
        return fault

    def _on_event(self, event: Message) -> None:
        observer, uuid = self._access.observer, event.get("uuid", "")
        if self._crew:
            self._crew.hear(self._access.connection.host, event)
        if event["event"] == "progress":
            self._status[uuid] = event["text"]
        elif event["event"] == "fault":
            finding = Finding("fail", event["signature"], event["message"])
            observer.fault(self._faults.about(uuid, finding))
        elif event["event"] == "alarm":
            self._faults.on_alarm(Charge(**event["charge"]))
        elif event["event"] == "finished":
            self._stages[uuid][event["stage"]] = event["value"]
        elif event["event"] == "evidence":
            self._seen = event
        elif event["event"] == "ended":
            self._on_ending(uuid, Ending(**event["ending"]))
        else:
            vitals = {
                device_name(self._access.watch.gpus[uuid]): [sample.get(key) for key in VITALS]
                for uuid, sample in event.get("vitals", {}).items()
            }
            observer.progress(self._describe_progress(), vitals)
            if len(self._ended) < len(self._devices):
                self._faults.while_others_run()

    def _on_ending(self, uuid: str, ending: Ending) -> None:
        self._ended.add(uuid)
        doing = self._status.pop(uuid, None)
        if ending.cause == "returned":
            self._values[uuid] = ending.value
        else:
            shipped = self._address["module"].startswith("pytest_burnin.checks.")
            finding = crash_cause.explain(ending, shipped)
            if doing and ending.cause not in ("fault", "stopped"):
                finding = replace(finding, message=f"{finding.message}; it was at: {doing}")
            self._faults.on_ending(uuid, finding)

    def _describe_progress(self) -> str:
        if not self._status:
            return str(self._address["name"])
        uuid = next(uuid for uuid in self._devices if uuid in self._status)
        others = len(self._devices) - len(self._ended) - 1
        more = f", and {others} more" if others else ""
        return f"{device_name(self._devices[uuid])}: {self._status[uuid]}{more}"

    def _weigh_snapshots(self, reply: Message) -> None:
        for moment in ("before", "after"):
            for uuid, state in reply[moment]["gpus"].items():
                if fault := state["fault"]:
                    if fault["severity"] == "error" and fault["signature"] != "driver.hung":
                        self._stages[uuid] = {}  # their speeds were shared or capped
                    self._faults.weigh(uuid, Finding(**fault))

    def _attach_evidence(self) -> None:
        evidence, name, seen = self._access.observer.evidence, self._address["name"], self._seen
        attach_counters(evidence, name, seen["before"], seen.get("after"), self._devices)
        sections = []
        for uuid, device in self._devices.items():
            ending = "finished" if uuid in self._values else "cut short"
            if uuid in self._faults.findings:
                ending = self._faults.findings[uuid].message
            printed = seen["logs"].get(uuid, "").rstrip() or "(printed nothing)"
            title = describe_device(self._access.connection.host, device)
            sections.append(f"== {title}\n{printed}\n[{ending}]\n")
        evidence.text(f"{name}-workload.log", "\n".join(sections))
        attach_period(evidence, name, seen, self._devices)
