"""`summary.json`: the verdicts, for programs."""

from __future__ import annotations

import json
from typing import Any, TextIO

from pytest_burnin.reports.text import caveats
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.plain import fields_of
from pytest_burnin.results.run import Run

FORMAT = 1


def write_summary(run: Run, file: TextIO, **first: str) -> None:
    """A server at a time, so that a fleet's is never in memory."""
    plan = run.plan
    facts = {
        **first,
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
    }
    file.write(json.dumps(facts, indent=2).removesuffix("\n}") + ',\n  "targets": {')
    for place, target in enumerate(run.targets):
        fields = (f'      "{k}": {_laid_out(v)}' for k, v in _describe_target(run, target).items())
        file.write("," * bool(place) + f"\n    {json.dumps(target)}: {{\n")
        file.write(",\n".join(fields) + "\n    }")
    file.write("\n  }\n}\n")


def _laid_out(value: object) -> str:
    if value and isinstance(value, list):
        return "[\n" + ",\n".join(f"        {json.dumps(item)}" for item in value) + "\n      ]"
    return json.dumps(value)


def _describe_target(run: Run, target: str) -> dict[str, Any]:
    return {
        "verdict": run.verdict(target),
        "attributes": run.plan.attributes.get(target, {}),
        "devices": run.plan.devices[target],
        "failures": _causes(run, target, "fail"),
        "errors": _causes(run, target, "error"),
        "not_checked": [fields_of(gap) for gap in run.gaps(target)],
        "notes": run.notes(target),
        "results": [
            {"test": brief.test.id, "gate": brief.test.gate, "outcome": brief.outcome}
            for brief in run.briefs(target)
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
