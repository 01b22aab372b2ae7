"""The pallet question, asked of one run."""

from __future__ import annotations

from collections import defaultdict

from pytest_burnin.diagnosis.hardware.as_built import traits_of
from pytest_burnin.diagnosis.hardware.cohorts import Pattern, patterns
from pytest_burnin.results.run import Run
from pytest_burnin.targets.monitor import makeup_in

_MOST = 5


def clusters_in(run: Run) -> list[Pattern]:
    """One for each cohort, since one fault trips many gates."""
    judged: list[str] = []
    failed: dict[str, set[str]] = defaultdict(set)
    for target in run.targets:
        verdicts = run.server_verdicts(target) or {target: run.verdict(target)}
        # A run of a few chosen checks leaves its sound servers incomplete.
        is_sound = not run.plan.members and any(b.outcome == "pass" for b in run.briefs(target))
        counting = ("pass", "fail", "incomplete") if is_sound else ("pass", "fail")
        judged += [host for host, verdict in verdicts.items() if verdict in counting]
        for finding, _ in run.causes(target):
            blamed = finding.servers_among(verdicts) if run.plan.members else [target]
            failed[finding.signature].update(blamed if finding.severity == "fail" else ())
    if len(judged) < 2 or not any(failed.values()):
        return []
    servers = {
        host: traits_of(makeup_in(run.histories.get(host, ""))) | run.plan.attributes.get(host, {})
        for host in judged
    }
    found = patterns(servers, failed, run.plan.hold_at)
    return list({each.labels: each for each in reversed(found)}.values())[::-1][:_MOST]
