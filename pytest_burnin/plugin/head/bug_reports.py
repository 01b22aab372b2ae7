"""Takes `nvidia-bug-report.sh` output from each server whose GPUs have failed, once in a run.

The script runs between two files of checks, when no load is on and the head has their results.
"""

from __future__ import annotations

import base64
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from pytest_burnin.diagnosis.hardware.fru import concerns_the_driver
from pytest_burnin.launch.protocols.worker import BugReportChunk
from pytest_burnin.nvidia.bug_report_files import BugReportNote, log_path, note_path, write_note
from pytest_burnin.plugin.worker_config import Assignment
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.results.parts import Part
from pytest_burnin.targets.connection import Connection
from pytest_burnin.targets.group.fixtures import Group

_CHUNK = 2**20  # of base64, so a multiple of four
_CUT_SHORT = "the run or the server stopped while the script was running"


def hosts_to_ask(
    findings: Iterable[Finding], target: str, members: Collection[str]
) -> Iterator[str]:
    for finding in findings:
        for part in (finding.parts or [Part(target)]) if finding.severity == "fail" else ():
            part = part if members else part.placed_in(target)
            if part.host in (members or [target]) and concerns_the_driver(finding.signature, part):
                yield part.host


class BugReporter:
    """The worker's side."""

    def __init__(self, assignment: Assignment, send: Callable[[BugReportChunk], None]) -> None:
        self._assignment = assignment
        self._send = send
        self._members = set(assignment.group.hosts if assignment.group else ())
        self._owed = dict.fromkeys(assignment.bug_reports_owed)
        self._taken = set(assignment.bug_reports_taken)

    def note(self, findings: Sequence[Finding]) -> None:
        self._owed |= dict.fromkeys(hosts_to_ask(findings, self._assignment.target, self._members))

    def take(self, connection: Connection, group: Group | None, is_last: bool) -> None:
        # The script would disturb other workers' GPUs, so the next lone worker runs it.
        if not self._assignment.takes_bug_reports or self._assignment.side_by_side:
            return
        hosts = [host for host in self._owed if host not in self._taken]
        if hosts and group is not None:
            # If the script hung a server that still takes part, its partners would suffer.
            hosts = [host for host in hosts if is_last or host not in group]
            group.call_on(hosts, lambda server: self._take(server.access.connection))
        elif hosts and not self._members:
            self._take(connection)

    def _take(self, connection: Connection) -> None:
        self._taken.add(connection.host)
        message: BugReportChunk = {
            "event": "bug_report",
            "host": connection.host,
            "time": time.time(),
            "data": "",
            "problem": _CUT_SHORT,
        }
        self._send(message)
        try:
            reply = connection.ask().bug_report()
        except (Fault, OSError) as error:
            reply = {"log": "", "problem": str(error)}
        for start in range(0, len(reply["log"]), _CHUNK):
            self._send({**message, "data": reply["log"][start : start + _CHUNK]})
        self._send({**message, "problem": reply["problem"]})


class BugReportFiles:
    """The head's side. A full disk costs the report, and never a result."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._unstored: dict[str, str] = {}

    def was_asked(self, host: str) -> bool:
        return os.path.exists(self._folder / note_path(host))

    def take(self, message: BugReportChunk) -> None:
        host = message["host"]
        if message["data"]:
            try:
                with (self._folder / log_path(host)).open("ab") as file:
                    file.write(base64.b64decode(message["data"]))
            except OSError as error:
                self._unstored[host] = f"the head could not store it: {error.strerror}"
        else:
            problem = self._unstored.get(host) or message["problem"]
            with contextlib.suppress(OSError):
                write_note(self._folder, host, BugReportNote(message["time"], problem))
