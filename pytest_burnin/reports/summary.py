"""`summary.json`: the verdicts, for programs."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from pytest_burnin.reports.text import caveats
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.run import Run

FORMAT = 1


def summarise(run: Run) -> dict[str, Any]:
    plan = run.plan
    return {
        "format": FORMAT,
        "level": plan.level,
        "length": plan.length,
        "simulated": plan.simulated,
        "stopped": run.stopped,
        "seed": plan.seed,
        "started": timestamp(plan.started),
        "profile": {"name": plan.profile, "hash": plan.profile_hash},
        "device_kind": plan.device_kind,
        "notes": caveats(plan),
        "targets": {target: _describe_target(run, target) for target in run.targets},
    }


def _describe_target(run: Run, target: str) -> dict[str, Any]:
    results = run.results(target)
    return {
        "verdict": run.verdict(target),
        "devices": run.plan.devices[target],
        "failures": _causes(run, target, "fail"),
        "errors": _causes(run, target, "error"),
        "not_checked": [asdict(gap) for gap in run.gaps(target)],
        "notes": run.notes(target),
        "results": [
            {
                "test": result.test.id,
                "gate": result.test.gate,
                "outcome": result.outcome,
                "measurements": [asdict(measurement) for measurement in result.measurements],
            }
            for result in results
        ],
    }


def _causes(run: Run, target: str, severity: str) -> list[dict[str, Any]]:
    return [
        {
            "signature": cause.finding.signature,
            "parts": cause.finding.parts,
            "evidence": cause.tests[0].folder,
            "message": cause.finding.message,
            "tests": [test.id for test in cause.tests],
        }
        for cause in run.causes(target)
        if cause.finding.severity == severity
    ]
