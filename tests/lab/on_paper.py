"""A campaign in a real ledger, whose readings are made up and judged by the real gates."""

import contextlib
import functools
from pathlib import Path

from pytest_burnin.diagnosis.telemetry.idle_events import Mark
from pytest_burnin.gates.gate import Gate
from pytest_burnin.ledger import opening, record_run
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.holds import look_for_clusters
from pytest_burnin.ledger.report import Report
from pytest_burnin.results.faults import Fault, Finding
from pytest_burnin.results.records import Gap, Part, PlannedTest, Result
from pytest_burnin.results.run import outcome_of
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.layer import CampaignRules
from pytest_burnin.spec.profile import GateSpec

WHO = {"by": "Ada", "reason": "she looked"}


@functools.cache
def shipped():
    return Draft("hgx-h100", Path()).freeze()


def profile_with(gates, **rules):
    specs = {name: GateSpec(**{"unit": "%", **terms}) for name, terms in gates.items()}
    return shipped().model_copy(update={"gates": specs, "campaign": CampaignRules(**rules)})


def reopen(path):
    ledger = Ledger(path, create=True)
    ledger.file.ask("PRAGMA synchronous = OFF")  # these tests cut no power
    return ledger


def begin(path, profile, servers):
    ledger = reopen(path)
    opening.open_campaign(ledger, profile, "full", 0, simulated=True)
    opening.deliver(ledger, servers, "")
    return ledger


def start(ledger, level, hosts, purpose="turn", hold=None, number=None):
    with ledger.writing() as campaign:
        number = number or len(campaign.runs) + 1
        details = {"purpose": purpose, "hold": hold, "gates": campaign.gates, "folder": "nowhere"}
        ledger.add("started", run=number, level=level, servers=list(hosts), **details)
    return number


def end(ledger, number):
    with ledger.writing():
        look_for_clusters(ledger)
        ledger.add("ended", run=number, stopped=None, can_resume=True)


def judged(profile, name, target, values, members=(), faults=()):
    """`values` are by a part's name. `faults` are findings that were seen beside them."""
    spec = profile.gates[name]
    gate = Gate(name, spec, target, lambda _: None, members=members)

    def key(part):
        host, _, rest = part.partition(" ")
        return Part(host, rest) if host in (members or [target]) else rest or None

    with contextlib.suppress(Fault):
        gate.check({key(part): value for part, value in values.items()})
    findings = [*gate.conclude(), *faults]
    test = PlannedTest(f"suites/{spec.level}/test_load.py::{name}[{target}]", target, name, "", "")
    return Result(
        test,
        outcome_of(findings) if findings else "pass",
        0,
        0,
        servers=gate.proven(members, findings) if members else [target],
        findings=findings,
        measurements=gate.measurements,
    )


def report_of(profile, level, target, results, members=()):
    """Every gate of the level that has no result was waived, or else not selected."""
    had = {result.test.gate for result in results}
    gaps = [
        Gap("waived", name, gate.waived) if gate.waived else Gap("left_out", name, "not selected")
        for name, gate in profile.gates.items()
        if gate.level == level and name not in had
    ]
    return Report(target, list(members), [], gaps, list(results), [])


def take_l10(ledger, hosts, failing=(), signature="ecc.uncorrected", gpus=1, makeup=None, **run):
    """One whole run. `makeup` gives a server's parts and firmware."""
    profile = ledger.refresh().profile
    number, reports = start(ledger, "l10", hosts, **run), []
    for host in hosts:
        parts = [f"{host} GPU {gpu}" for gpu in range(gpus * (host in failing))]
        faults = [Finding("fail", signature, "it broke", [part]) for part in parts]
        result = judged(profile, next(iter(profile.gates)), host, {host: 100}, faults=faults)
        reports.append(report_of(profile, "l10", host, [result]))
    marks = {host: Mark(makeup=makeup(host)) for host in hosts} if makeup else {}
    record_run.record_reports(ledger, number, reports, marks)
    end(ledger, number)
    return number
