"""What a report means for each of its servers in a campaign."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pytest_burnin.ledger.blame import blames_a_cable
from pytest_burnin.ledger.report import Report, as_run
from pytest_burnin.ledger.state import Result
from pytest_burnin.loads import load_of
from pytest_burnin.results.common_cause import under_a_slow_fleet
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.run import CUT_SHORT
from pytest_burnin.spec.layer import Level

ACROSS_THE_CLUSTER = "cluster.all_reduce.errors"


class Verdicts(NamedTuple):
    results: dict[Result, list[str]]
    is_whole: bool  # all of its servers worked together, and nothing went wrong
    errors: dict[str, Finding]  # by host, why it could not be judged; these use up a retry


def verdicts_of(report: Report, level: Level, was_stopped: bool = False) -> Verdicts:
    """`was_stopped` by a person or by the stop rule, which is no fault of any server."""
    run = as_run([report])
    plain = run.server_verdicts(report.target) or {report.target: run.verdict(report.target)}
    hosts = set(plain)
    broken: set[str] = set()
    wired: set[str] = set()
    reasons: dict[str, Finding] = {}
    for finding in under_a_slow_fleet([f for result in report.results for f in result.findings]):
        blamed = finding.servers_among(hosts) if report.members else [report.target]
        if finding.severity == "fail":
            (wired if blames_a_cable(finding.signature, level) else broken).update(blamed)
        elif finding.signature != CUT_SHORT or not was_stopped:
            for host in blamed or [report.target]:
                reasons.setdefault(host, finding)

    results: dict[Result, list[str]] = defaultdict(list)
    clean = _clean(report)
    for host, verdict in plain.items():
        if verdict == "fail" and host in wired - broken:
            results["parked"].append(host)
        else:
            results["clean" if verdict == "incomplete" and host in clean else verdict].append(host)

    # A server that is left unproven by another's fault is tried again without that other.
    is_excused = was_stopped or bool(results.keys() & {"fail", "parked", "error"})
    left_out = [
        f"{gap.what}: {gap.reason}" for gap in run.gaps(report.target) if gap.kind == "left_out"
    ]
    unproven = Finding("error", "incomplete", next(iter(left_out), "a check did not prove it"))
    errors = {
        h: why
        for h in results.get("error", ())
        if (why := reasons.get(h) or reasons.get(report.target))
    }
    errors |= dict.fromkeys(() if is_excused else results.get("incomplete", ()), unproven)
    return Verdicts(dict(results), _is_whole(report, level, set(results)), errors)


def _clean(report: Report) -> set[str]:
    """The servers that came through all the checks that were chosen."""
    skipped = (result for result in report.results if result.outcome == "skipped")
    # The closing counters skip after they have been judged, to say that no load came before.
    if not all(
        load_of(each.test.module).role == "closing" and each.skipped_itself for each in skipped
    ):
        return set()
    judged = [result for result in report.results if result.outcome in ("pass", "fail", "error")]
    if not any(gap.reason == "not selected" for gap in report.gaps) or not report.results:
        return set()
    hosts = set(report.servers)
    return hosts.intersection(*(result.servers for result in judged)) if report.members else hosts


def _is_whole(report: Report, level: Level, results: set[Result]) -> bool:
    if level == "l10" or any(result.went_wrong for result in report.results):
        return False
    if results == {"pass"}:
        return True
    has_summed = any(result.test.gate == ACROSS_THE_CLUSTER for result in report.results)
    has_links = any((result.test.gate or "").startswith("links.ports") for result in report.results)
    return level == "l12" and results == {"clean"} and has_summed and has_links
