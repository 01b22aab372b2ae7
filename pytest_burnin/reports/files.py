"""The report files of one run, or of several merged."""

from __future__ import annotations

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_burnin.reports.allure import write_allure
from pytest_burnin.reports.junit import write_junit
from pytest_burnin.reports.summary import FORMAT, summarise
from pytest_burnin.results.run import Run, StoredRun, Verdict
from pytest_burnin.spec.layer import LENGTHS

_WORST_FIRST = ("fail", "error", "incomplete", "pass")
_LENGTHS: tuple[str, ...] = LENGTHS


def write_reports(run: Run, folder: Path) -> None:
    """In the run's own folder, in place of any that were made from less of its journal."""
    shutil.rmtree(folder / "allure-results", ignore_errors=True)
    _write([StoredRun(run, folder)], summarise(run), folder)


def write_merged_reports(runs: Sequence[StoredRun], folder: Path) -> None:
    summaries = [{"folder": str(stored.folder), **summarise(stored.run)} for stored in runs]
    _write(runs, {"format": FORMAT, "levels": merged_verdicts(runs), "runs": summaries}, folder)


def merged_verdicts(runs: Sequence[StoredRun]) -> dict[str, dict[str, Verdict]]:
    """By level and target: the worst of its runs, leaving out what a later pass made good."""
    by_target: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in sorted((stored.run for stored in runs), key=lambda run: run.plan.started):
        for target in run.targets:
            standing = by_target[run.plan.level, target]
            if run.verdict(target) == "pass":
                standing[:] = [
                    r for r in standing if r.verdict(target) == "fail" or not _covers(run, r)
                ]
            standing.append(run)
    levels: dict[str, dict[str, Verdict]] = defaultdict(dict)
    for (level, target), standing in by_target.items():
        levels[level][target] = min(
            (run.verdict(target) for run in standing), key=_WORST_FIRST.index
        )
    return levels


def _covers(later: Run, earlier: Run) -> bool:
    new, old = later.plan, earlier.plan
    as_long = _LENGTHS.index(new.length) >= _LENGTHS.index(old.length)
    return as_long and (new.profile_hash, new.simulated) == (old.profile_hash, old.simulated)


def _write(runs: Sequence[StoredRun], summary: dict[str, Any], folder: Path) -> None:
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    write_junit(runs, folder / "junit.xml")
    write_allure(runs, folder / "allure-results")
