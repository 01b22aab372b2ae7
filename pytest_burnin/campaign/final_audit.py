"""The last census before hand-over, since a server may have stood idle for weeks."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from pytest_burnin.campaign.amending import recheck_amended_passes
from pytest_burnin.campaign.fleet_recheck import recheck_fleet
from pytest_burnin.campaign.handover_blockers import deliverable, obstacles
from pytest_burnin.campaign.runner.inventory_reload import LiveInventory, known_inventory
from pytest_burnin.campaign.runner.loop import Runner
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.spec.layer import Level

_LEVELS: tuple[Level, ...] = ("l10", "l11")  # only L11 reads the firmware of NICs and BMCs


def run_final_audit(
    ledger: Ledger, inventory: Path | None, tell: Callable[[str], None]
) -> list[str]:
    """Returns why some server that would be delivered did not pass the census."""
    delivery = LiveInventory(inventory or known_inventory(ledger, "with --inventory"), "l10")
    delivery.record(ledger)
    runner = Runner(ledger, delivery, tell)
    recheck_amended_passes(ledger)
    recheck_fleet(ledger)
    hosts = [server.host for server in deliverable(ledger.campaign)]
    if not delivery.inventory.attributes.keys() >= set(hosts):
        return delivery.unlisted(ledger.campaign)
    for level in _LEVELS:
        if in_the_way := obstacles(ledger.campaign):
            return in_the_way
        runner.to_count, began = set(hosts), ledger.campaign.event
        with runner.passing_signals_on():
            runner.drive(only_a_census=level)
        if unseen := [host for host in hosts if not _was_seen(ledger.campaign, host, began)]:
            unvouched = f"The last census did not vouch for {listed(unseen)}."
            return obstacles(ledger.campaign) or [unvouched]
    return []


def _was_seen(campaign: Campaign, host: str, since: int) -> bool:
    return any(
        result in ("clean", "pass") and campaign.run_of(id).began > since
        for id, result in campaign.servers[host].reports.items()
    )
