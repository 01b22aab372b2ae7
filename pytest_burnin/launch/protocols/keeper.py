"""Between the head and a keeper, which also relays what the head and its worker say."""

from __future__ import annotations

from typing import Literal, TypedDict, final


class Moment(TypedDict):
    """A place in a server's kernel log. The wall clock may be set back at any time."""

    boot: str | None
    uptime: float | None
    logged_to: int | None  # the sequence number of the last record


class Hello(Moment):
    """What a later keeper needs to find the log since then, and to clear up after this one."""

    event: Literal["hello"]
    hostname: str
    scratch: str
    keeper: tuple[int, str | None]  # its process id and start time
    worker: tuple[int, str | None]


class Work(TypedDict):
    assignment: str
    folder: str
    parcel: str
    patience: float  # seconds for which the head may be silent


class Call(TypedDict):
    """The first message. Every release reads `build` first, and `Refused` must keep its form."""

    build: str
    privileged: list[str]
    earlier: Hello | None  # of the keeper that was lost
    work: Work | None  # None: only report the log since `earlier`


@final
class Signal(TypedDict):
    event: Literal["heartbeat", "halt"]


class Refused(TypedDict):
    event: Literal["refused"]
    signature: str
    message: str


class WorkerEnded(TypedDict):
    event: Literal["worker_ended"]
    why: str  # empty unless the keeper stopped it


class LogSince(TypedDict):
    """The kernel log since a `Moment`."""

    event: Literal["log_since"]
    rebooted: bool
    log: str  # to be shown
    since: str  # the rest of that boot
    gap: str  # what can no longer be seen


class LogAcrossBoots(LogSince, total=False):
    ending_unseen: str  # why the end of that boot's log is missing
    unplaced: str  # that boot's log, if nothing says which part of it came later
    between: list[str]  # each boot that followed
    this_boot: str


NO_LOG: LogAcrossBoots = {
    "event": "log_since",
    "rebooted": False,
    "log": "",
    "since": "",
    "gap": "",
}

ToKeeper = Call | Signal
FromKeeper = Hello | Refused | WorkerEnded | LogSince
