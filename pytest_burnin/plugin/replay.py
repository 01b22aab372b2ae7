"""Shows results through the head's own hooks, so that the terminal, -x and --lf work as always."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pytest

from pytest_burnin.plugin.progress import Progress
from pytest_burnin.reports import text
from pytest_burnin.results.records import Result


class _Sentence:
    """Stands where pytest expects a traceback."""

    def __init__(self, result: Result, folder: Path) -> None:
        self._text = text.failure_text(result, folder, with_command=False)
        self.reprcrash = _Crash(
            path=result.test.id.partition("::")[0], lineno=0, message=text.headline(result)
        )

    def toterminal(self, writer: Any) -> None:
        writer.line(self._text)

    def __str__(self) -> str:
        return self._text


class _Crash(SimpleNamespace):
    def __str__(self) -> str:
        return str(self.message)


class Replay:
    def __init__(self, session: pytest.Session, folder: Path, progress: Progress) -> None:
        self._session = session
        self._items = {item.nodeid: item for item in session.items}
        self._folder = folder
        self._progress = progress
        self._all_reports: dict[str, list[pytest.TestReport]] = {}

    def show(self, result: Result) -> None:
        self._progress.clear()
        hook, test_id = self._session.config.hook, result.test.id
        item = self._items.get(test_id)
        if item is None:  # a fault that no planned test reported
            self._session.testscollected += 1
        module, _, name = test_id.partition("::")
        location = (module, item.location[1] if item else None, name.replace("::", "."))

        def report(when: Literal["setup", "call", "teardown"], **fields: Any) -> None:
            fields = {"outcome": "passed", "longrepr": None, **fields}
            keywords = dict.fromkeys(item.keywords if item else (), 1)
            hook.pytest_runtest_logreport(
                report=pytest.TestReport(test_id, location, keywords, when=when, **fields)  # type: ignore[arg-type]
            )

        verdict: dict[str, Any] = {}
        if result.went_wrong:
            verdict = {"outcome": "failed", "longrepr": _Sentence(result, self._folder)}
        elif result.outcome != "pass":
            where = (module, (location[1] or 0) + 1, text.headline(result))
            verdict = {"outcome": "skipped", "longrepr": where}
        hook.pytest_runtest_logstart(nodeid=test_id, location=location)
        report("setup")
        report(
            "call",
            **verdict,
            sections=[(title, text.printable(body)) for title, body in result.output],
            start=result.start,
            stop=result.stop,
            duration=result.stop - result.start,
            user_properties=list(result.properties),
            burnin_outcome=result.outcome,
        )
        report("teardown")
        hook.pytest_runtest_logfinish(nodeid=test_id, location=location)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("error", "E", "ERROR") if getattr(report, "burnin_outcome", "") == "error" else None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_hide_repeats(self, terminalreporter: Any) -> Generator[None]:
        """One dead GPU fails every gate of its load. Its page of text is printed once."""
        for category in ("failed", "error"):
            if reports := terminalreporter.stats.get(category):
                self._all_reports[category] = reports
                first_of: dict[str, pytest.TestReport] = {}
                for report in reports:
                    crash = getattr(report.longrepr, "reprcrash", None)
                    first_of.setdefault(crash.message if crash else report.nodeid, report)
                terminalreporter.stats[category] = list(first_of.values())
        return (yield)

    @pytest.hookimpl(tryfirst=True, specname="pytest_terminal_summary")
    def pytest_restore_repeats(self, terminalreporter: Any) -> None:
        """Runs after the pages are printed, and before the short summary and the counts."""
        terminalreporter.stats.update(self._all_reports)
