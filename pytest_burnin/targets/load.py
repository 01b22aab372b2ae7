"""Runs one workload on some devices, and turns what comes back into values, faults and evidence."""

from __future__ import annotations

import inspect
import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_burnin.diagnosis import endings
from pytest_burnin.launch.messages import Message
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.targets.identity import describe_device, device_name
from pytest_burnin.targets.server import PROBE_SECONDS, Access

Workload = Callable[..., Any] | str

_START_SECONDS = 300.0  # importing torch from a network file system is slow
# A crash is this GPU's own once another GPU has outlived it by this long.
_OUTLIVED_SECONDS = 10.0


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

    def __init__(self, access: Access, devices: Sequence[Message], workload: Workload) -> None:
        self._access = access
        self._devices = {device["uuid"]: device for device in devices}
        self._address = _address(workload)
        self._values: dict[str, Any] = {}
        self._findings: dict[str, Finding] = {}
        self._ended_at: dict[str, float] = {}
        self._journalled: set[str] = set()
        self._status: dict[str, str] = {}
        self._stages: dict[str, dict[str, Any]] = {uuid: {} for uuid in self._devices}
        self._evidence_so_far: Message | None = None

    def run(
        self, arguments: Mapping[str, Any], timeout: float, hang_after: float | None
    ) -> dict[str, Any]:
        """A value or a `Fault` for each device."""
        try:
            json.dumps(arguments)
        except TypeError as error:
            raise TypeError(f"a workload's arguments must be JSON: {error}") from None
        for uuid, device in self._devices.items():
            if device.get("fault"):
                self._blame(uuid, Finding(**device["fault"]))
        request = {
            "devices": [d for uuid, d in self._devices.items() if uuid not in self._findings],
            "workload": self._address,
            "arguments": arguments,
            "seed": self._access.seed,
            "timeout": timeout,
            "hang_after": hang_after,
            "start_timeout": _START_SECONDS,
            "probe_timeout": PROBE_SECONDS,
        }
        try:
            reply = self._access.connection.call("load", request, self._on_event)
        except BaseException:  # Ctrl-C after a fault must still leave its logs
            if self._evidence_so_far:
                self._attach_evidence(self._evidence_so_far)
            raise
        self._weigh_snapshots(reply)
        self._spare_if_all_alike()
        self._journal(self._findings)
        self._attach_evidence(reply)
        return {uuid: self._result(uuid) for uuid in self._devices}

    def _result(self, uuid: str) -> Any:
        if uuid not in self._findings:
            return self._values[uuid]
        fault = Fault.of([self._findings[uuid]])
        if uuid not in self._values:
            fault.finished = self._stages[uuid]
        return fault

    def _about(self, uuid: str, finding: Finding) -> Finding:
        part = describe_device(self._access.connection.host, self._devices[uuid])
        return replace(finding, message=f"{part}: {finding.message}", parts=[part])

    def _blame(self, uuid: str, finding: Finding) -> None:
        self._findings[uuid] = self._about(uuid, finding)
        if len(self._devices) == 1 or not endings.could_be_software(finding):
            self._journal([uuid])

    def _journal(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if uuid not in self._journalled and self._findings[uuid].severity == "fail":
                self._journalled.add(uuid)
                self._access.observer.fault(self._findings[uuid])

    def _on_event(self, event: Message) -> None:
        observer, uuid = self._access.observer, event.get("uuid", "")
        if event["event"] == "progress":
            self._status[uuid] = event["text"]
        elif event["event"] == "fault":
            observer.fault(self._about(uuid, Finding("fail", event["signature"], event["message"])))
        elif event["event"] == "finished":
            self._stages[uuid][event["stage"]] = event["value"]
        elif event["event"] == "evidence":
            self._evidence_so_far = event
        elif event["event"] == "ended":
            self._on_ending(uuid, event["ending"])
        else:
            observer.progress(self._describe_progress())
            if len(self._ended_at) < len(self._devices):
                long_ago = time.monotonic() - _OUTLIVED_SECONDS
                self._journal(u for u in self._findings if self._ended_at.get(u, 0) < long_ago)

    def _on_ending(self, uuid: str, ending: Message) -> None:
        self._ended_at[uuid] = time.monotonic()
        doing = self._status.pop(uuid, None)
        if ending["kind"] == "returned":
            self._values[uuid] = ending["value"]
        else:
            shipped = self._address["module"].startswith("pytest_burnin.workloads.")
            finding = endings.explain(ending, shipped)
            if doing and ending["kind"] != "fault":
                finding = replace(finding, message=f"{finding.message}; it was at: {doing}")
            self._blame(uuid, finding)

    def _describe_progress(self) -> str:
        if not self._status:
            return str(self._address["name"])
        uuid = next(uuid for uuid in self._devices if uuid in self._status)
        others = len(self._devices) - len(self._ended_at) - 1
        more = f", and {others} more" if others else ""
        return f"{device_name(self._devices[uuid])}: {self._status[uuid]}{more}"

    def _weigh_snapshots(self, reply: Message) -> None:
        """The driver's word that a GPU is broken outranks whatever its workload said."""
        for moment in ("before", "after"):
            for uuid, state in reply[moment]["gpus"].items():
                known = self._findings.get(uuid)
                if state["fault"] and state["fault"]["signature"] == "gpu.busy":
                    self._stages[uuid] = {}  # their speeds were shared with someone else
                if state["fault"] and (known is None or state["fault"]["severity"] == "fail"):
                    finding = Finding(**state["fault"])
                    if known and known.signature != finding.signature:
                        earlier = known.message.removeprefix(f"{known.parts[0]}: ")
                        finding = replace(finding, message=f"{finding.message}; {earlier}")
                    elif known:
                        continue
                    self._blame(uuid, finding)

    def _spare_if_all_alike(self) -> None:
        findings = self._findings
        alike = len({finding.signature for finding in findings.values()}) == 1
        if alike and len(findings) == len(self._devices) > 1 and not self._journalled:
            for uuid, finding in findings.items():
                if endings.could_be_software(finding):
                    message = (
                        f"{finding.message}; all {len(findings)} devices did the same, "
                        "so the cause is not isolated"
                    )
                    findings[uuid] = replace(finding, severity="error", message=message)

    def _attach_evidence(self, reply: Message) -> None:
        evidence, name = self._access.observer.evidence, self._address["name"]
        before, after = reply["before"], reply.get("after")
        counters = _counter_rows("host", before["host"], after and after["host"])
        for uuid, state in before["gpus"].items():
            label = device_name(self._devices[uuid])
            counters += _counter_rows(
                label, state["counters"], after and after["gpus"][uuid]["counters"]
            )
        evidence.table(f"{name}-counters", counters)

        sections = []
        for uuid, device in self._devices.items():
            ending = "finished" if uuid in self._values else "cut short"
            if uuid in self._findings:
                ending = self._findings[uuid].message
            printed = reply["logs"].get(uuid, "").rstrip() or "(printed nothing)"
            title = describe_device(self._access.connection.host, device)
            sections.append(f"== {title}\n{printed}\n[{ending}]\n")
        evidence.text(f"{name}-workload.log", "\n".join(sections))
        evidence.text(f"{name}-kernel.log", reply["kernel_log"])


def _counter_rows(part: str, before: Message, after: Message | None) -> list[dict[str, object]]:
    def shown(counters: Message | None, name: str) -> object:
        if counters is None:
            return "cut short"
        return "not readable" if counters.get(name) is None else counters[name]

    return [
        {"part": part, "counter": name, "before": shown(before, name), "after": shown(after, name)}
        for name in before
    ]
