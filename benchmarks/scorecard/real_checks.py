"""Calls L10's own check functions, fixtures and gates without pytest, which judges nothing."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple
from unittest import SkipTest

import pytest

from pytest_burnin.gates.gate import Gate
from pytest_burnin.loads import load_of
from pytest_burnin.plugin.suites import installed_suites
from pytest_burnin.results.evidence import Evidence
from pytest_burnin.results.faults import Fault, Finding, NotApplicable
from pytest_burnin.results.records import Outcome, PlannedTest, Result
from pytest_burnin.results.run import outcome_of
from pytest_burnin.spec.gates import matching
from pytest_burnin.spec.profile import Profile


class Check(NamedTuple):
    module: str
    names: dict[str, Any]  # the module's
    function: Callable[..., None]
    gate: str


class NoEvidence(Evidence):
    def __init__(self) -> None:
        super().__init__(self._drop)

    def _drop(self, *_: object, **__: object) -> None:
        pass

    text = json = table = _drop


def checks_of(profile: Profile) -> list[Check]:
    """In the order of a run."""
    files = {f"suites/l10/{file.name}": file for file in installed_suites().glob("l10/test_*.py")}
    return [
        Check(module, names, function, gate)
        for module in sorted(files, key=lambda name: load_of(name).order)
        for names in [runpy.run_path(str(files[module]))]
        for function in (each for name, each in names.items() if name.startswith("test_"))
        for pattern in function.pytestmark[0].args
        for gate in matching(pattern, profile.gates)
    ]


def judge(
    checks: Iterable[Check], host: str, profile: Profile, fixtures: dict[str, Any]
) -> Iterator[Result]:
    """`fixtures` are the plugin's. Those of a module are made once for it."""
    by_module: dict[str, dict[str, Any]] = {}
    for check in checks:
        yield _judge(check, host, profile, by_module.setdefault(check.module, dict(fixtures)))


def _judge(check: Check, host: str, profile: Profile, fixtures: dict[str, Any]) -> Result:
    fixtures["gate"] = gate = Gate(check.gate, profile.gates[check.gate], host, lambda _: None)
    outcome: Outcome = "pass"
    findings: list[Finding] = []
    try:
        _call(check.function, check, fixtures)
    except Fault as fault:
        findings = fault.findings
    except NotApplicable:
        outcome = "not_applicable"
    except (pytest.skip.Exception, SkipTest):
        outcome = "skipped"
    findings = [*findings, *gate.conclude()]
    if not findings and outcome == "pass":
        findings = gate.omissions(list(fixtures.get("gpus", ())))
        outcome = "not_applicable" if gate.not_judged()[0] else "pass"
    test = PlannedTest(f"{check.module}::{check.gate}[{host}]", host, check.gate, "", "")
    result = Result(test, outcome_of(findings) if findings else outcome, 0, 0, findings=findings)
    result.measurements, result.ballots = gate.measurements, gate.ballots
    return result


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _call(function: Callable[..., Any], check: Check, fixtures: dict[str, Any]) -> Any:
    for name in _parameters(function):
        if name not in fixtures:
            fixtures[name] = _call(inspect.unwrap(check.names[name]), check, fixtures)
    return function(*(fixtures[name] for name in _parameters(function)))
