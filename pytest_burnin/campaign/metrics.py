"""A campaign as Prometheus reads it. No series is a single server's, so a fleet costs few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pytest_burnin.campaign.alarms import alarms, overdue_since
from pytest_burnin.campaign.handover_blockers import obstacles
from pytest_burnin.campaign.runner.heartbeat import has_work, last_beat
from pytest_burnin.campaign.status import RUNNER_LOCK
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.state import STAGES
from pytest_burnin.preflight.time_estimate import stage_limits
from pytest_burnin.reports.messages import printable
from pytest_burnin.spec.layer import LEVELS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(ledger: Ledger, now: float) -> bytes:
    """Of the campaign as the ledger last read it."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Gauges(ledger, now))
    return generate_latest(registry)


class _Gauges(Collector):
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger, self._now = ledger, now

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_servers()
        yield from self._of_the_alarms()
        yield from self._of_the_runner()

    def _of_the_servers(self) -> Iterator[Metric]:
        campaign = self._ledger.campaign
        terms = (campaign.profile.name, campaign.length)
        yield self._table("campaign_info", "The campaign's terms.", "profile length", {terms: 1})
        stages = campaign.stage_counts
        late = Counter(campaign.servers[h].stage for h in overdue_since(campaign, self._now))
        limits = stage_limits(campaign.profile, campaign.length)
        for name, meaning, values in (
            ("servers", "Servers in each stage.", {(s,): stages[s] for s in STAGES}),
            ("servers_overdue", "Servers too long in a stage.", {(s,): late[s] for s in STAGES}),
        ):
            yield self._table(name, meaning, "stage", values)
        by_stage = {(stage,): limit for stage, limit in limits.items()}
        yield self._table("stage_limit_seconds", "The time allowed in a stage.", "stage", by_stage)
        tickets = Counter((name,) for each in campaign.open_tickets for name in each.signatures)
        yield self._table("open_tickets", "Open tickets that have it.", "signature", tickets)
        paused = {(level,): level in campaign.pauses for level in LEVELS}
        yield self._table("level_paused", "1 if its stop rule has tripped.", "level", paused)
        yield self._one("open_holds", "Holds that are not released.", len(campaign.open_holds))
        yield self._one("handover_obstacles", "Things in the way.", len(obstacles(campaign)))

    def _of_the_alarms(self) -> Iterator[Metric]:
        found = {(each.kind, each.key): each for each in alarms(self._ledger.campaign, self._now)}
        sizes = {labels: len(alarm.hosts) for labels, alarm in found.items()}
        yield self._table("alarm_servers", "Servers in each open alarm.", "kind cause", sizes)
        times = {labels: alarm.since for labels, alarm in found.items()}
        yield self._table("alarm_start_timestamp_seconds", "When it began.", "kind cause", times)

    def _of_the_runner(self) -> Iterator[Metric]:
        ledger, beat = self._ledger, last_beat(self._ledger.path)
        yield self._one("open_runs", "Runs that have not ended.", len(ledger.campaign.open_runs))
        yield self._one("work_to_do", "1 if a run is open or due.", has_work(ledger.campaign))
        yield self._one("driver_running", "1 if a runner exists.", ledger.lock(RUNNER_LOCK).is_held)
        yield self._one(
            "driver_silence_seconds",
            "Since the runner's last sign of life; 0 if it ended properly or never started.",
            0 if beat is None else max(0, self._now - beat),
        )

    def _one(self, name: str, meaning: str, value: float) -> Metric:
        return self._table(name, meaning, "", {(): value})

    def _table(self, name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
        """Every series says which campaign it is of, and whether that is simulated."""
        ours = (self._ledger.path.name, str(self._ledger.campaign.simulated).lower())
        names = ["campaign", "simulated", *labels.split()]
        family = GaugeMetricFamily(f"burnin_{name}", meaning, labels=names)
        for its, value in values.items():
            family.add_metric([printable(each) for each in (*ours, *its)], float(value))
        return family
