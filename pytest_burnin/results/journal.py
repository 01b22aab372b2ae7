"""`journal.jsonl`: every event as it arrives. The reports are a function of this file."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_burnin.results.faults import Finding
from pytest_burnin.results.plain import fields_of
from pytest_burnin.results.records import (
    Attachment,
    Gap,
    Plan,
    PlannedTest,
    Result,
    SeenDevice,
    SeenFault,
)
from pytest_burnin.results.run import Run

FORMAT = 1
FILE_NAME = "journal.jsonl"

NO_END = "the run did not end"


@dataclass
class Devices:
    """What a server was found to have, and what of it the profile leaves untested."""

    target: str
    devices: list[SeenDevice]
    gaps: list[Gap]


parse_result = TypeAdapter(Result).validate_python
parse_fault = TypeAdapter(SeenFault).validate_python
parse_devices = TypeAdapter(Devices).validate_python
_parse_tests = TypeAdapter(list[PlannedTest]).validate_python
_parse_gaps = TypeAdapter(list[Gap]).validate_python
_to_json = json.JSONEncoder(default=fields_of).encode


class Journal:
    """Appends events, and keeps `run` as it would be if the file were read back.

    What a full disk refuses stays in memory, and is offered again with each later event.
    """

    run: Run

    def __init__(self, folder: Path, mode: str) -> None:
        self._open(folder, mode)
        self._written = 0
        self._unwritten = bytearray()
        self._unsynced = False

    def _open(self, folder: Path, mode: str) -> None:
        """Raises `BlockingIOError` if another run is writing to it."""
        self._path = folder / FILE_NAME
        self._file = self._path.open(mode, buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            if isinstance(error, BlockingIOError):
                raise

    @classmethod
    def begin(cls, folder: Path, plan: Plan) -> Journal:
        journal = cls(folder, "xb")
        journal.run = Run(plan, journal._load)
        header = replace(plan, tests=[], gaps={}, attributes={})
        if plan.members:  # their attributes are their servers', and not their own
            header = replace(header, attributes=plan.attributes)
        journal._append("plan", {"format": FORMAT, **fields_of(header)})
        by_target = defaultdict(list)
        for test in plan.tests:
            by_target[test.target].append(test)
        for target in plan.devices:
            share = {"attributes": plan.attributes.get(target, {}), "gaps": plan.gaps[target]}
            journal._append("planned", {"target": target, **share, "tests": by_target[target]})
        journal.sync()
        return journal

    @classmethod
    def resume(cls, folder: Path) -> Journal:
        """Nothing is written until the first event is added."""
        journal = cls(folder, "r+b")
        journal.run, journal._written = _read(folder / FILE_NAME, journal._load)
        return journal

    def move_to(self, folder: Path) -> None:
        """Go on in a copy, and leave the file as it is."""
        shutil.copyfile(self._path, folder / FILE_NAME)
        self._file.close()
        self._open(folder, "r+b")
        self.flush()

    def add_result(self, result: Result) -> None:
        self.run.add_result(result, self._written + len(self._unwritten))
        self._append("result", fields_of(result))

    def add_fault(self, fault: SeenFault) -> None:
        self.run.add_fault(fault)
        self._append("fault", fields_of(fault))

    def add_attachment(self, test_id: str, attachment: Attachment) -> None:
        self.run.add_attachment(test_id, attachment)
        self._append("attachment", {"test": test_id, **fields_of(attachment)})

    def add_devices(self, seen: Devices) -> None:
        if seen.devices != self.run.devices.get(seen.target):
            self.run.add_devices(seen.target, seen.devices, seen.gaps)
            self._append("devices", fields_of(seen))

    def add_history(self, target: str, packed: str) -> None:
        self.run.histories[target] = packed
        self._append("history", {"target": target, "packed": packed})

    def reopen(self, target: str, tests: Sequence[PlannedTest], attempt: int) -> None:
        self.run.reopen(target, tests, attempt)
        self._append("resume", {"target": target, "attempt": attempt, "tests": tests})

    def end(self, stopped: str | None) -> None:
        self.run.stopped = stopped
        self._append("end", {"stopped": stopped})
        self.sync()

    def sync(self) -> None:
        if self._unsynced:
            self._unsynced = False
            with contextlib.suppress(OSError):
                os.fsync(self._file.fileno())

    def flush(self) -> None:
        """Raises `OSError` unless the file now holds every event."""
        while self._unwritten:
            # Over the half line, if any, that a killed head left at the end.
            count = os.pwrite(self._file.fileno(), self._unwritten, self._written)
            self._written += count
            del self._unwritten[:count]

    def _append(self, event: str, fields: dict[str, Any]) -> None:
        self._unwritten += _to_json({"event": event, **fields}).encode() + b"\n"
        self._unsynced = True
        with contextlib.suppress(OSError):
            self.flush()

    def _load(self, places: Sequence[int]) -> list[Result]:
        return _load(self._path, places, self._written, self._unwritten)


@contextlib.contextmanager
def reading(folder: Path, refusal: Callable[[str, str], Exception]) -> Iterator[None]:
    """Turns what is wrong with a folder that the user named into a `refusal`."""
    try:
        yield
    except OSError as error:
        problem = f"it is no run's folder: {FILE_NAME}: {error.strerror}"
        raise refusal(str(folder), problem) from None
    except (ValueError, KeyError) as error:
        raise refusal(str(folder), f"its journal is damaged: {error}") from None


def read_journal(folder: Path) -> Run:
    """The run in `folder`, made whole if its head was killed or its file damaged."""
    path = folder / FILE_NAME
    run, _ = _read(path, partial(_load, path, written=sys.maxsize))
    cause = run.stopped or "its result is not in the journal"
    for result in run.results_owed(cause, path.stat().st_mtime):
        run.add_result(result)
    return run


def _load(
    path: Path, places: Sequence[int], written: int, unwritten: bytes | bytearray = b""
) -> list[Result]:
    """The journal is the file's first `written` bytes, and then `unwritten`."""
    results = []
    with path.open("rb") as file:
        for place in places:
            file.seek(place)
            line = file.readline() if place < written else b""
            if not line.endswith(b"\n"):
                start = max(0, place - written)
                line += unwritten[start : unwritten.index(b"\n", start)]
            results.append(parse_result(json.loads(line)))
    return results


def _read(path: Path, load: Callable[[Sequence[int]], list[Result]]) -> tuple[Run, int]:
    """The run as it is written, and where its last whole line ends."""
    damaged = []
    with path.open("rb") as file:
        header = json.loads(file.readline())
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(f"{path} is not a journal of format {FORMAT}")
        run, place = Run(TypeAdapter(Plan).validate_python(header), load), file.tell()
        run.stopped = NO_END
        for number, line in enumerate(file, 2):
            if not line.endswith(b"\n"):  # it was cut off in the writing
                break
            try:
                _replay(json.loads(line), place, run)
            except (ValueError, KeyError, TypeError):
                damaged.append(number)
            place += len(line)
    if damaged:  # the line may have held a fault, of any target
        now = path.stat().st_mtime
        lost = Finding("error", "journal.damaged", f"line {damaged[0]} of the journal is damaged")
        for target in run.targets:
            stand_in = PlannedTest(f"{FILE_NAME}::is_whole[{target}]", target, None, ".", "")
            run.add_result(replace(run.result_from(stand_in, lost, now, now), unfinished=False))
    return run, place


def _replay(event: dict[str, Any], place: int, run: Run) -> None:
    if event["event"] == "result":
        run.add_result(parse_result(event), place)
    elif event["event"] == "fault":
        run.add_fault(parse_fault(event))
    elif event["event"] == "attachment":
        run.add_attachment(
            event["test"], Attachment(event["name"], event["path"], event["media_type"])
        )
    elif event["event"] == "history":
        run.histories[event["target"]] = event["packed"]
    elif event["event"] == "devices":
        seen = parse_devices(event)
        run.add_devices(seen.target, seen.devices, seen.gaps)
    elif event["event"] == "planned":
        run.plan.attributes[event["target"]] = event["attributes"]
        run.plan.gaps[event["target"]] = _parse_gaps(event["gaps"])
        run.plan.tests.extend(tests := _tests_of(event))
        run.reopen(event["target"], tests, 1)
    elif event["event"] == "resume":
        run.reopen(event["target"], _tests_of(event), event["attempt"])
        run.stopped = NO_END
    elif event["event"] == "end":
        run.stopped = event["stopped"]


def _tests_of(event: dict[str, Any]) -> list[PlannedTest]:
    for test in event["tests"]:  # every server has the same ones
        for key in ("target", "gate", "description"):
            test[key] = test[key] and sys.intern(test[key])
    return _parse_tests(event["tests"])
