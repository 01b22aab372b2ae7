"""JUnit XML: a suite for each target, with the measurements as properties."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import junitparser

from pytest_burnin.diagnosis.wording import number
from pytest_burnin.reports import text
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.records import Result
from pytest_burnin.results.run import Run, StoredRun


def write_junit(runs: Iterable[StoredRun], path: Path) -> None:
    xml = junitparser.JUnitXml("burn-in")
    for run, folder, label in runs:
        for target in run.targets:
            # Not add_testsuite(), which compares with every suite so far.
            xml.append(_suite(run, target, folder, f" ({label})" if label else ""))
    xml.update_statistics()
    xml.write(str(path), pretty=True)


def _suite(run: Run, target: str, folder: Path, suffix: str) -> junitparser.TestSuite:
    plan = run.plan
    suite = junitparser.TestSuite(f"{plan.level}.{target}{suffix}")
    suite.hostname, suite.timestamp = target, timestamp(plan.started)
    facts = [
        ("verdict", run.verdict(target)),
        ("level", plan.level),
        ("length", plan.length),
        ("seed", str(plan.seed)),
        ("profile", plan.profile),
        ("profile_hash", plan.profile_hash),
        *(("note", note) for note in text.caveats(plan)),
        *(("not_checked", line) for line in text.gap_lines(run.gaps(target))),
    ]
    suite.append(_properties(facts))
    suite.add_testcases([_case(result, folder, suffix) for result in run.results(target)])
    return suite


def _properties(pairs: Iterable[tuple[str, str]]) -> junitparser.Properties:
    properties = junitparser.Properties()
    for name, value in pairs:
        properties.add_property(junitparser.Property(text.printable(name), text.printable(value)))
    return properties


def _case(result: Result, folder: Path, suffix: str) -> junitparser.TestCase:
    module, _, name = text.printable(result.test.id).partition("::")
    class_name = module.removesuffix(".py").strip("/").replace("/", ".")
    case = junitparser.TestCase(name + suffix, class_name, round(result.stop - result.start, 3))

    pairs = [("gate", result.test.gate)] if result.test.gate else []
    for measurement in result.measurements:
        value = f"{number(measurement.value, 6)} {measurement.unit}"
        pairs.append((f"{measurement.name}[{measurement.part}]", value))
        if measurement.limit:
            pairs.append((f"{measurement.name}.limit", text.limit_text(measurement)))
    pairs += [("signature", signature) for signature in text.signatures(result)]
    pairs += [("note", note) for note in result.notes]
    if pairs := [*dict.fromkeys(pairs), *result.properties]:
        case.append(_properties(pairs))

    if result.went_wrong:
        kind = junitparser.Failure if result.outcome == "fail" else junitparser.Error
        entry = kind(text.headline(result), text.signatures(result)[0])
        entry.text = text.failure_text(result, folder)
        case.append(entry)
        if result.output:
            case.system_out = text.printable("\n".join(body for _, body in result.output))
    elif result.outcome != "pass":
        case.append(junitparser.Skipped(text.headline(result), result.outcome))
    return case
