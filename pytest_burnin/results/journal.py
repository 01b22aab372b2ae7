"""`journal.jsonl`: every event as it arrives. The reports are a function of this file."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_burnin.results.faults import Finding
from pytest_burnin.results.records import Attachment, Plan, Result, SeenFault
from pytest_burnin.results.run import Run

FORMAT = 1
FILE_NAME = "journal.jsonl"

parse_result = TypeAdapter(Result).validate_python
parse_fault = TypeAdapter(SeenFault).validate_python


class Journal:
    """Appends events, and keeps `run` as it would be if the file were read back."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.run = Run(plan)
        self._file = (folder / FILE_NAME).open("x", encoding="ascii")
        self._append("plan", {"format": FORMAT, **asdict(plan)}, durable=True)

    def add_result(self, result: Result) -> None:
        self.run.add_result(result)
        self._append("result", asdict(result), durable=result.went_wrong)

    def add_fault(self, fault: SeenFault) -> None:
        self.run.add_fault(fault)
        self._append("fault", asdict(fault), durable=True)

    def add_attachment(self, test_id: str, attachment: Attachment) -> None:
        self.run.add_attachment(test_id, attachment)
        self._append("attachment", {"test": test_id, **asdict(attachment)})

    def end(self, stopped: str | None) -> None:
        self.run.stopped = stopped
        self._append("end", {"stopped": stopped}, durable=True)
        self._file.close()

    def _append(self, event: str, fields: dict[str, Any], durable: bool = False) -> None:
        self._file.write(json.dumps({"event": event, **fields}) + "\n")
        self._file.flush()
        if durable:  # a server that has just shown a fault may be about to go down
            os.fsync(self._file.fileno())


def read_journal(folder: Path) -> Run:
    """The run in `folder`, made whole if its head was killed or its file damaged."""
    path = folder / FILE_NAME
    damaged = []
    with path.open("rb") as file:
        header = json.loads(file.readline())
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(f"{path} is not a journal of format {FORMAT}")
        run = Run(TypeAdapter(Plan).validate_python(header))
        run.stopped = "the run did not end"
        for number, line in enumerate(file, 2):
            if not line.endswith(b"\n"):  # it was cut off in the writing
                break
            try:
                _replay(json.loads(line), run)
            except (ValueError, KeyError, TypeError):
                damaged.append(number)
    now = path.stat().st_mtime
    if run.stopped or run.unreported or damaged:
        for result in run.results_owed(run.stopped or "its result is not in the journal", now):
            run.add_result(result)
    if damaged:  # the line may have held a fault, of any target
        lost = Finding("error", "journal.damaged", f"line {damaged[0]} of the journal is damaged")
        for test in {test.target: test for test in run.plan.tests}.values():
            stand_in = replace(test, id=f"{FILE_NAME}::is_whole[{test.target}]", gate=None)
            run.add_result(run.result_from(stand_in, lost, now, now))
    return run


def _replay(event: dict[str, Any], run: Run) -> None:
    if event["event"] == "result":
        run.add_result(parse_result(event))
    elif event["event"] == "fault":
        run.add_fault(parse_fault(event))
    elif event["event"] == "attachment":
        run.add_attachment(
            event["test"], Attachment(event["name"], event["path"], event["media_type"])
        )
    elif event["event"] == "end":
        run.stopped = event["stopped"]
