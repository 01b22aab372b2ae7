"""Allure results, grouped by level, rack and server, with a category for each signature."""

from __future__ import annotations

import hashlib
import html
import json
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from allure_commons import model2
from allure_commons.logger import AllureFileLogger

from pytest_burnin.diagnosis.wording import number
from pytest_burnin.reports import text
from pytest_burnin.results.records import Attachment, Measurement, Outcome, Result, Step
from pytest_burnin.results.run import StoredRun

_STATUS: dict[Outcome, str] = {
    "pass": "passed",
    "fail": "failed",
    "error": "broken",
    "waived": "skipped",
    "not_applicable": "skipped",
    "skipped": "skipped",
}
_NEXT_STEP = {
    "fail": "The hardware is at fault. Send the part to repair, then start again at L10.",
    "error": "The hardware could not be judged. Do not repair it: fix the cause and run again.",
}
_HELD = {True: "Held", False: "MISSED", None: "Not judged"}


def write_allure(runs: Sequence[StoredRun], destination: Path) -> None:
    logger = AllureFileLogger(destination)
    for stored in runs:
        _RunWriter(stored, logger).write()
    results = [r for run, _, _ in runs for target in run.targets for r in run.results(target)]
    (destination / "categories.json").write_text(json.dumps(_categories(results), indent=2))
    lines = [line for stored in runs for line in _environment(stored)]
    (destination / "environment.properties").write_text("".join(lines))


class _RunWriter:
    def __init__(self, stored: StoredRun, logger: AllureFileLogger) -> None:
        self._run, self._folder, label = stored
        # Allure would fold a rerun over an earlier failure of the same name.
        self._suffix = f" ({label})" if label else ""
        self._logger = logger
        self._sources: dict[str, str] = {}

    def write(self) -> None:
        for target in self._run.targets:
            for result in self._run.results(target):
                self._logger.report_result(self._test_result(result))

    def _test_result(self, result: Result) -> model2.TestResult:
        plan, test = self._run.plan, result.test
        test_id = text.printable(test.id) + self._suffix
        history = hashlib.sha256(test_id.encode()).hexdigest()
        labels = {
            "parentSuite": plan.level.upper(),
            "suite": "no rack",
            "subSuite": test.target,
            "host": test.target,
            "package": test_id.partition("::")[0],
            "framework": "pytest-burnin",
        }
        tags = (f"{plan.length} run", f"on the {plan.device_kind.upper()}")
        details = None
        if result.outcome != "pass":
            trace = text.failure_text(result, self._folder) if result.went_wrong else None
            details = model2.StatusDetails(message=text.headline(result), trace=trace)
        return model2.TestResult(
            uuid=str(uuid.uuid4()),
            historyId=history,
            testCaseId=history,
            name=test_id.partition("::")[2],
            fullName=test_id,
            status=_STATUS[result.outcome],
            statusDetails=details,
            stage="finished",
            start=_milliseconds(result.start),
            stop=_milliseconds(result.stop),
            descriptionHtml=self._description(result),
            labels=[
                *(model2.Label(name, value) for name, value in labels.items()),
                *(model2.Label("tag", tag) for tag in tags),
            ],
            steps=[_step(step) for step in result.steps],
            attachments=self._attachments(result),
        )

    def _description(self, result: Result) -> str:
        """Allure's style sheet flattens lists and paragraphs, so the layout is line breaks."""
        judged = [m for m in result.measurements if m.limit]
        paragraphs = [
            [_NEXT_STEP[result.outcome]] if result.went_wrong else [],
            [
                f"{_HELD[m.held]}: {_measured(m)}; gate is {text.limit_text(m)}"
                for m in sorted(judged, key=lambda m: m.held is not False)
            ],
            result.notes,
            [result.test.description] if result.test.description else [],
            [_measured(m) for m in result.measurements if not m.limit],
            text.caveats(self._run.plan),
        ]
        return "<br><br>".join(
            "<br>".join(html.escape(text.printable(line)) for line in lines)
            for lines in paragraphs
            if lines
        )

    def _attachments(self, result: Result) -> list[model2.Attachment]:
        files = list(result.attachments)
        if result.went_wrong:
            script = f"{result.test.folder}/{text.REPRO_SCRIPT}"
            files.insert(0, Attachment(text.REPRO_SCRIPT, script, "text/plain"))
        return [
            model2.Attachment(text.printable(file.name), self._copy(file.path), file.media_type)
            for file in files
            if (self._folder / file.path).is_file()
        ]

    def _copy(self, path: str) -> str:
        """A load's evidence is copied once, however many tests link to it."""
        if path not in self._sources:
            self._sources[path] = f"{uuid.uuid4()}-attachment{Path(path).suffix}"
            self._logger.report_attached_file(self._folder / path, self._sources[path])
        return self._sources[path]


def _categories(results: list[Result]) -> list[dict[str, object]]:
    seen = {(r.outcome, signature) for r in results for signature in text.signatures(r)}
    return [
        {
            "name": f"{outcome}: {signature}",
            "matchedStatuses": [_STATUS[outcome]],
            "traceRegex": rf"[\s\S]*\nsignature: {re.escape(signature)}\n[\s\S]*",
        }
        for outcome, signature in sorted(seen)
    ]


def _environment(stored: StoredRun) -> list[str]:
    run, plan = stored.run, stored.run.plan
    prefix = f"{stored.label.replace(' ', '_')}." if stored.label else ""
    facts = {f"verdict.{target}": run.verdict(target) for target in run.targets}
    facts_of_run = {
        "stopped": run.stopped,  # the overview shows only the first five
        "note": " ".join(text.caveats(plan)),
        "length": plan.length,
        "profile": f"{plan.profile} ({plan.profile_hash[:12]})",
        "seed": str(plan.seed),
    }
    unchecked = {
        f"not_checked.{target}": "; ".join(text.gap_lines(run.gaps(target)))
        for target in run.targets
    }
    # A JSON string's escapes are also those of a Java properties file.
    return [
        f"{prefix}{key}={json.dumps(value)[1:-1]}\n"
        for key, value in {**facts, **facts_of_run, **unchecked}.items()
        if value
    ]


def _measured(measurement: Measurement) -> str:
    value = f"{number(measurement.value, 4)} {measurement.unit}"
    return f"{measurement.part}: {measurement.name} = {value}"


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _step(step: Step) -> model2.TestStepResult:
    return model2.TestStepResult(
        name=text.printable(step.title),
        status=_STATUS[step.outcome],
        stage="finished",
        start=_milliseconds(step.start),
        stop=_milliseconds(step.stop or step.start),
        steps=[_step(inner) for inner in step.steps],
    )
