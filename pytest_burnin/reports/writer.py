"""The report files of one run, or of several merged."""

from __future__ import annotations

import csv
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pytest_burnin.reports.allure import AllureResults
from pytest_burnin.reports.junit import JUnitFile
from pytest_burnin.reports.summary import FORMAT, write_summary
from pytest_burnin.results.evidence import inert
from pytest_burnin.results.run import WORST_FIRST, Run, StoredRun, Verdict
from pytest_burnin.spec.layer import LENGTHS

_LENGTHS: tuple[str, ...] = LENGTHS


def write_reports(run: Run, folder: Path) -> None:
    """Writes into the run's own folder, replacing reports made from less of its journal."""
    remove_reports(folder)
    with replacing(folder / "summary.json") as file:
        write_summary(run, file)
    _write_results([StoredRun(run, folder)], folder)


def remove_reports(folder: Path) -> None:
    for name in ("allure-results", "allure-report"):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in ("summary.json", "junit.xml", "measurements.csv"):
        (folder / name).unlink(missing_ok=True)


def write_merged_reports(runs: Sequence[StoredRun], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "summary.json") as file:
        merged = {
            "levels": merged_verdicts(runs),
            "servers": merged_verdicts(runs, of_servers=True),
        }
        verdicts = json.dumps({"format": FORMAT, **merged}, indent=2)
        file.write(verdicts.removesuffix("\n}") + ',\n  "runs": [\n')
        for place, stored in enumerate(runs):
            file.write("," if place else "")
            write_summary(stored.run, file, folder=str(stored.folder))
        file.write("]}\n")
    _write_results(runs, folder)


def merged_verdicts(
    runs: Sequence[StoredRun], of_servers: bool = False
) -> dict[str, dict[str, Verdict]]:
    """By level and target: the worst of its runs, leaving out what a later pass made good.

    `of_servers` gives those of the servers in racks and clusters instead.
    """
    by_name: dict[tuple[str, str], list[tuple[Run, Verdict]]] = defaultdict(list)
    for run in sorted((stored.run for stored in runs), key=lambda run: run.plan.started):
        for target in run.targets:
            own = run.server_verdicts(target) if of_servers else {target: run.verdict(target)}
            for name, verdict in own.items():
                standing = by_name[run.plan.level, name]
                if verdict == "pass":
                    standing[:] = [
                        (r, v) for r, v in standing if v == "fail" or not _covers(run, r)
                    ]
                standing.append((run, verdict))
    levels: dict[str, dict[str, Verdict]] = defaultdict(dict)
    for (level, name), standing in by_name.items():
        levels[level][name] = min((verdict for _, verdict in standing), key=WORST_FIRST.index)
    return levels


def _covers(later: Run, earlier: Run) -> bool:
    new, old = later.plan, earlier.plan
    as_long = _LENGTHS.index(new.length) >= _LENGTHS.index(old.length)
    return as_long and (new.profile_hash, new.simulated) == (old.profile_hash, old.simulated)


def _write_results(runs: Sequence[StoredRun], folder: Path) -> None:
    allure = AllureResults(runs, folder / "allure-results")
    with replacing(folder / "junit.xml") as xml, replacing(folder / "measurements.csv") as sheet:
        junit, table = JUnitFile(runs, xml), csv.writer(sheet)
        table.writerow(["run", "server", "name", "part", "value", "unit", "held"])
        for stored in runs:
            for target in stored.run.targets:
                results = stored.run.results(target)
                junit.add(stored, target, results)
                allure.add(stored, results)
                for m in (each for result in results for each in result.measurements):
                    figure = (inert(m.name), str(m.part), m.value, inert(m.unit), m.held)
                    table.writerow((stored.label, target, *figure))
        junit.end()


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[TextIO]:
    """Half a file must not be taken for a whole one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(mode)
        with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
