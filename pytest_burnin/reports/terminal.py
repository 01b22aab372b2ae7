"""The table that ends a run."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_burnin.reports import text
from pytest_burnin.results.run import Run

_COLOURS = {"pass": "green", "fail": "red", "error": "yellow", "incomplete": "yellow"}
_MOST_NOTES = 10


class Line(NamedTuple):
    text: str
    colour: str | None = None


def describe_devices(models: list[str]) -> str:
    return (
        ", ".join(f"{count} x {model}" for model, count in Counter(models).items()) or "none found"
    )


def closing_lines(run: Run, folder: Path) -> Iterator[Line]:
    width = max(len("server"), *map(len, run.targets))
    yield Line(f"{'server':{width}}  verdict     passed  failed  errors  devices")
    for target in run.targets:
        verdict = run.verdict(target)
        counts = Counter(result.outcome for result in run.results(target))
        yield Line(
            f"{target:{width}}  {verdict.upper():10}  {counts['pass']:6}  {counts['fail']:6}  "
            f"{counts['error']:6}  {text.printable(describe_devices(run.plan.devices[target]))}",
            _COLOURS[verdict],
        )
    for target in run.targets:
        if causes := run.causes(target):
            yield Line("")
        for finding, tests in causes:
            reach = f" ({len(tests)} checks)" if len(tests) > 1 else ""
            label = text.printable(f"{finding.severity.upper()} {finding.signature}{reach}")
            yield Line(label, _COLOURS[finding.severity])
            yield Line("  " + text.printable(finding.message).replace("\n", "\n  "))
        if gaps := text.gap_lines(run.gaps(target)):
            yield Line("")
            yield Line(f"Not checked on {target}:")
            yield from (Line(f"  {gap}") for gap in gaps)
        if notes := run.notes(target):
            yield Line("")
            yield Line(f"Notes on {target}:")
            yield from (Line(f"  {text.printable(note)}") for note in notes[:_MOST_NOTES])
            if len(notes) > _MOST_NOTES:
                yield Line(f"  and {len(notes) - _MOST_NOTES} more, in summary.json")
    yield Line("")
    yield from (Line(note, "yellow") for note in text.caveats(run.plan))
    yield Line(f"Reports: {folder}/ (summary.json, junit.xml, evidence/)")
    yield Line(f"To browse: allure serve {shlex.quote(str(folder / 'allure-results'))}")
