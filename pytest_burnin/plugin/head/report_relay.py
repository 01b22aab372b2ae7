"""Shows results through the head's own hooks, so that the terminal, -x and --lf work as always."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, cast

import pytest

from pytest_burnin.diagnosis.hardware.cohorts import family_of
from pytest_burnin.plugin.head.progress import Progress
from pytest_burnin.plugin.pytest_private import check_of, hide_percentages, reports_by_category
from pytest_burnin.reports import messages
from pytest_burnin.results.records import Result


class _FailureText:
    """Stands where pytest expects a traceback."""

    def __init__(self, result: Result, folder: Path) -> None:
        self._text = messages.failure_text(result, folder, with_command=False)
        self.reprcrash = _Crash(
            path=result.test.module, lineno=0, message=messages.headline(result)
        )

    def toterminal(self, writer: Any) -> None:
        writer.line(self._text)

    def __str__(self) -> str:
        return self._text


class _Crash(SimpleNamespace):
    def __str__(self) -> str:
        return str(self.message)


def _category(report: pytest.TestReport) -> str:
    return "error" if getattr(report, "burnin_outcome", "") == "error" else report.outcome


class ReportRelay:
    def __init__(
        self,
        session: pytest.Session,
        items: Mapping[str, pytest.Item],
        folder: Path,
        progress: Progress,
        is_a_fleet: bool,
    ) -> None:
        """Unless -v is given, a fleet's results print nothing but the first of each signature."""
        config = session.config
        self._session = session
        self._items = items
        self._folder = folder
        self._progress = progress
        self._terminal = cast(Any, config.pluginmanager.get_plugin("terminalreporter"))
        self._folds = is_a_fleet and config.get_verbosity() <= 0 and bool(self._terminal)
        self._lists_passes = self._folds and (
            config.option.durations is not None or bool(set("pP") & set(self._terminal.reportchars))
        )
        self._is_silent = False
        self._first_reports: dict[tuple[str, ...], pytest.TestReport] = {}
        self._keywords: dict[pytest.Item | None, dict[str, Any]] = {None: {}}
        self._all_reports: dict[str, list[pytest.TestReport]] = {}
        if self._folds:
            self._terminal.showfspath = False
            hide_percentages(self._terminal)

    def show(self, result: Result) -> None:
        self._progress.count(result)
        if not self._folds:
            self._progress.clear()
        hook, test_id = self._session.config.hook, result.test.id
        check = check_of(self._items[test_id]) if test_id in self._items else None
        if check is None:  # a fault that no planned test reported, or one that was not selected
            self._session.testscollected += 1
        elif check not in self._keywords:
            self._keywords[check] = dict.fromkeys(check.keywords, 1)
        module, _, name = test_id.partition("::")
        location = (module, check.location[1] if check else None, name.replace("::", "."))

        def report(when: Literal["setup", "call", "teardown"], **fields: Any) -> pytest.TestReport:
            fields = {"outcome": "passed", "longrepr": None, **fields}
            made = pytest.TestReport(test_id, location, self._keywords[check], when=when, **fields)
            hook.pytest_runtest_logreport(report=made)
            return made

        verdict: dict[str, Any] = {}
        if result.went_wrong:
            verdict = {"outcome": "failed", "longrepr": _FailureText(result, self._folder)}
        elif result.outcome != "pass":
            where = (module, (location[1] or 0) + 1, messages.headline(result))
            verdict = {"outcome": "skipped", "longrepr": where}
        self._is_silent = self._folds
        hook.pytest_runtest_logstart(nodeid=test_id, location=location)
        report("setup")
        called = report(
            "call",
            **verdict,
            sections=[(title, messages.printable(body)) for title, body in result.output],
            start=result.start,
            stop=result.stop,
            duration=result.stop - result.start,
            user_properties=list(result.properties),
            burnin_outcome=result.outcome,
        )
        report("teardown")
        hook.pytest_runtest_logfinish(nodeid=test_id, location=location)
        self._is_silent = False
        if self._folds:
            self._fold(result, called)

    def _fold(self, result: Result, report: pytest.TestReport) -> None:
        """The terminal would keep every report, and print a page for every failure."""
        stats, signatures = reports_by_category(self._terminal), messages.signatures(result)
        stats.pop("", None)
        if result.outcome == "pass" and self._lists_passes:
            return
        first = self._first_reports.setdefault(
            (result.outcome, *map(family_of, signatures[:1]), result.reason), report
        )
        if (kept := stats.get(_category(report))) and kept[-1] is report:
            kept[-1] = first
        if first is report and result.went_wrong:
            said = messages.headline(result).partition("\n")[0]
            colour = {"red" if result.outcome == "fail" else "yellow": True}
            self._progress.say(f"first {result.outcome.upper()} {signatures[0]}: {said}", **colour)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if self._is_silent:
            return (_category(report) if report.when == "call" else "", "", "")
        return ("error", "E", "ERROR") if _category(report) == "error" else None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_hide_repeats(self, terminalreporter: Any) -> Generator[None]:
        """One dead GPU fails every gate of its load. Its page of text is printed once."""
        stats = reports_by_category(terminalreporter)
        for category in ("failed", "error"):
            if reports := stats.get(category):
                self._all_reports[category] = reports
                first_of: dict[str, pytest.TestReport] = {}
                for report in reports:
                    crash = getattr(report.longrepr, "reprcrash", None)
                    first_of.setdefault(crash.message if crash else report.nodeid, report)
                stats[category] = list(first_of.values())
        try:
            return (yield)
        finally:
            stats.update(self._all_reports)

    @pytest.hookimpl(tryfirst=True, specname="pytest_terminal_summary")
    def pytest_restore_repeats(self, terminalreporter: Any) -> None:
        """Runs after the pages are printed, and before the short summary and the counts."""
        if not self._folds:
            reports_by_category(terminalreporter).update(self._all_reports)
