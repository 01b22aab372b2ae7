"""The run's folder: the head writes everything that arrives here, before it shows it."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_burnin.launch.messages import Message
from pytest_burnin.plugin.witness import FAILURE_FILE
from pytest_burnin.reports import plot
from pytest_burnin.reports.repro import Repro
from pytest_burnin.reports.text import REPRO_SCRIPT, failure_text
from pytest_burnin.results.evidence import TELEMETRY_SUFFIX, unique_file_name
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.journal import Journal, parse_fault, parse_result
from pytest_burnin.results.records import Attachment, Plan, PlannedTest, Result


class Recorder:
    def __init__(
        self, folder: Path, plan: Plan, repro: Repro, show: Callable[[Result], None]
    ) -> None:
        repro.profile_file.write_text(repro.profile_yaml)
        self._journal = Journal(folder, plan)
        self._folder = folder
        self._repro = repro
        self._show = show
        self._tests = {test.id: test for test in plan.tests}
        self._unprepared = {test.folder: test.id for test in plan.tests}
        self._drawn: dict[tuple[str, ...], Attachment] = {}

    def on_message(self, message: Message) -> None:
        if message["event"] == "attachment":
            content = base64.b64decode(message["data"])
            test = self._tests[message["test"]]
            attachment = self._append_to_file(
                test, message["name"], message["path"], message["media_type"], content
            )
            if message["first"]:
                self._journal.add_attachment(test.id, attachment)
        elif message["event"] == "fault":
            self._journal.add_fault(parse_fault(message))
        elif message["event"] == "result":
            self._record(parse_result(message))

    def record_loss(self, test: PlannedTest, finding: Finding, since: float, log: str) -> None:
        """The result of a test whose worker cannot give one."""
        result = self._journal.run.result_from(test, finding, since, time.time())
        result.output = [("Worker's output", log)] if log.strip() else []
        self._record(result)

    def leave_out_the_rest(self, reason: str) -> None:
        now = time.time()
        for test in self._journal.run.unreported:
            self._journal.add_result(
                Result(test, "skipped", now, now, servers=[test.target], reason=reason)
            )

    def end(self, stopped: str | None) -> None:
        owed = self._journal.run.results_owed(stopped or "no result arrived", time.time())
        for result in owed:
            self._store(result)
        self._journal.end(stopped)
        for result in owed:
            self._show(result)

    def _record(self, result: Result) -> None:
        self._store(result)
        self._show(result)

    def _store(self, result: Result) -> None:
        folder = self._evidence_folder(result.test)
        if result.went_wrong and result.output:
            printed = "\n".join(f"== {title}\n{body}" for title, body in result.output)
            name = unique_file_name("output.log", set(os.listdir(folder)))
            result.attachments.append(
                self._append_to_file(result.test, name, name, "text/plain", printed.encode())
            )
        if result.went_wrong:
            result.attachments = [*self._plots(result), *result.attachments]
        self._journal.add_result(result)
        if result.went_wrong:
            with (folder / FAILURE_FILE).open("a", encoding="utf-8") as file:
                file.write(failure_text(result, self._folder) + "\n")
            self._link_shared_evidence(result, folder)

    def _plots(self, result: Result) -> Iterator[Attachment]:
        """Each is drawn once, however many gates of a load the same devices miss."""
        test = result.test
        parts = dict.fromkeys(part for finding in result.findings for part in finding.parts)
        for file in result.attachments:
            if not file.name.endswith(TELEMETRY_SUFFIX):
                continue
            load = file.name.removesuffix(TELEMETRY_SUFFIX)
            try:
                telemetry = plot.read_telemetry(self._folder / file.path)
                picked = {
                    device: part.removeprefix(f"{test.target} ")
                    for part in parts
                    for device in telemetry
                    if f"{part} ".startswith(f"{test.target} {device} ")
                }
                if not picked and result.outcome == "error":
                    continue
                if (key := (file.path, *picked)) not in self._drawn:
                    image = plot.draw(telemetry, picked, f"{test.target}: {load}")
                    taken = set(os.listdir(self._folder / test.folder))
                    name = unique_file_name(f"{load}-plot.png", taken)
                    self._drawn[key] = self._append_to_file(test, name, name, "image/png", image)
                yield self._drawn[key]
            except Exception as error:  # a picture is not worth a result
                result.notes.append(f"{file.name} could not be drawn: {error!r}")

    def _link_shared_evidence(self, result: Result, folder: Path) -> None:
        """A failure's folder must be enough by itself, though a shared load ran in another test."""
        taken = set(os.listdir(folder))
        for attachment in result.attachments:
            source = self._folder / attachment.path
            if source.parent != folder:
                link = folder / unique_file_name(source.name, taken)
                try:
                    os.link(source, link)
                except OSError:
                    with contextlib.suppress(FileNotFoundError):
                        shutil.copyfile(source, link)

    def _evidence_folder(self, test: PlannedTest) -> Path:
        folder = self._folder / test.folder
        if test_id := self._unprepared.pop(test.folder, None):
            folder.mkdir(parents=True, exist_ok=True)
            script = folder / REPRO_SCRIPT
            script.write_text(self._repro.script(test_id), encoding="utf-8")
            script.chmod(0o755)
        return folder

    def _append_to_file(
        self, test: PlannedTest, name: str, path: str, media_type: str, content: bytes
    ) -> Attachment:
        file_name = Path(path).name  # wherever the worker says, it goes in the test's folder
        with (self._evidence_folder(test) / file_name).open("ab") as file:
            file.write(content)
        return Attachment(name, f"{test.folder}/{file_name}", media_type)
