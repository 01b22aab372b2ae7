"""The report files of one run, or of several merged."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_burnin.reports.allure import write_allure
from pytest_burnin.reports.junit import write_junit
from pytest_burnin.reports.summary import FORMAT, summarise
from pytest_burnin.results.run import Run, StoredRun, Verdict


def write_reports(run: Run, folder: Path) -> None:
    """In the run's own folder, in place of any that were made from less of its journal."""
    shutil.rmtree(folder / "allure-results", ignore_errors=True)
    _write([StoredRun(run, folder)], summarise(run), folder)


def write_merged_reports(runs: Sequence[StoredRun], folder: Path) -> None:
    summaries = [{"folder": str(stored.folder), **summarise(stored.run)} for stored in runs]
    _write(runs, {"format": FORMAT, "levels": merged_verdicts(runs), "runs": summaries}, folder)


def merged_verdicts(runs: Sequence[StoredRun]) -> dict[str, dict[str, Verdict]]:
    """By level and target: that of its latest run, unless any run failed it."""
    levels: dict[str, dict[str, Verdict]] = {}
    for run in sorted((stored.run for stored in runs), key=lambda run: run.plan.started):
        verdicts = levels.setdefault(run.plan.level, {})
        for target in run.targets:
            if verdicts.get(target) != "fail":
                verdicts[target] = run.verdict(target)
    return levels


def _write(runs: Sequence[StoredRun], summary: dict[str, Any], folder: Path) -> None:
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    write_junit(runs, folder / "junit.xml")
    write_allure(runs, folder / "allure-results")
