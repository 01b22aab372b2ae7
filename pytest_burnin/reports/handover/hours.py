"""The hours of load that each server has come through since its last failure or change."""

from __future__ import annotations

from collections import defaultdict

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.loads import shipped_loads
from pytest_burnin.reports.handover.sources import Source
from pytest_burnin.spec.layer import LEVELS, CampaignRules, Level

_MEASURED = {load.hours_in for load in shipped_loads()}


class CleanHours:
    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._hours: dict[tuple[str, Level], float] = defaultdict(float)

    def add(self, source: Source) -> None:
        run, report = source.run, source.report
        profile = self._campaign.profile_of(run.gates)
        durations = profile.lengths[self._campaign.length]
        if run.purpose == "hold":
            durations = durations.stretched((profile.campaign or CampaignRules()).repeat_longer)
        hosts = set(source.hosts)
        for result in (each for each in report.results if each.outcome == "pass"):
            # A test's own start and stop would count set-up and waiting, and know no virtual clock.
            # So a load counts for its duration, once the gate that checks its work has passed.
            gate = result.test.gate or ""
            for load in (each for each in shipped_loads() if gate.startswith(each.proven_by)):
                for host in hosts.intersection(result.servers) if report.members else hosts:
                    self._hours[host, run.level] += getattr(durations, load.settings[0].key) / 3600
            for each in result.measurements:
                if each.name in _MEASURED and each.part.host in hosts:
                    self._hours[each.part.host, run.level] += each.value

    def of(self, host: str) -> dict[str, float]:
        by_level: dict[str, float] = {level: self._hours[host, level] for level in LEVELS}
        return {k: round(v, 4) for k, v in (by_level | {"total": sum(by_level.values())}).items()}
