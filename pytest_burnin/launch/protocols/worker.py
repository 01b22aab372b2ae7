"""Between the head and a worker."""

from __future__ import annotations

from typing import Literal, TypedDict, cast

from pytest_burnin.launch.protocols.keeper import Signal
from pytest_burnin.results.journal import Devices, parse_devices, parse_fault, parse_result
from pytest_burnin.results.plain import fields_of
from pytest_burnin.results.records import Result, SeenFault


class Orders(TypedDict):
    assignment: str  # an `Assignment`, as JSON


class Heartbeat(TypedDict):
    event: Literal["heartbeat"]


class Started(TypedDict):
    event: Literal["started"]
    test: str


class Waited(TypedDict):
    event: Literal["waited"]
    seconds: float  # in a request to the agent, which has a deadline of its own


class Progress(TypedDict):
    event: Literal["progress"]
    text: str
    hottest: float | None
    vitals: str  # JSON, which is small, and which the head reads only if the server dies


class Checkpoint(TypedDict):
    event: Literal["history"]
    of: str | None  # None: the worker's target
    packed: str


class AttachmentChunk(TypedDict):
    event: Literal["attachment"]
    test: str
    name: str
    path: str
    media_type: str
    first: bool
    data: str  # base64


class BugReportChunk(TypedDict):
    event: Literal["bug_report"]
    host: str
    time: float
    data: str  # base64; empty in the first message and the last
    problem: str


class Record(TypedDict):
    """Its other keys are the record's fields, as in the journal."""

    event: Literal["result", "fault", "devices"]


ToWorker = Orders | Signal
FromWorker = (
    Heartbeat | Started | Waited | Progress | Checkpoint | AttachmentChunk | BugReportChunk | Record
)

_EVENTS = {Result: "result", SeenFault: "fault", Devices: "devices"}


def message_of(record: Result | SeenFault | Devices) -> Record:
    return cast(Record, {"event": _EVENTS[type(record)], **fields_of(record)})


def record_in(message: Record) -> Result | SeenFault | Devices:
    match message["event"]:
        case "result":
            return parse_result(message)
        case "fault":
            return parse_fault(message)
        case "devices":
            return parse_devices(message)
