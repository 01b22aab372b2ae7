"""A server may have waited for weeks since its last run, so it is looked at before it is given."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from pytest_burnin.ledger.book import Ledger
from pytest_burnin.pipeline.delivery import Delivery, known_inventory
from pytest_burnin.pipeline.driver import Driver
from pytest_burnin.pipeline.readiness import deliverable, obstacles
from pytest_burnin.plugin.second_look import take_a_second_look
from pytest_burnin.reports.campaign_text import listed


def take_a_last_census(
    ledger: Ledger, inventory: Path | None, tell: Callable[[str], None]
) -> list[str]:
    """Returns what is in the way of hand-over afterwards."""
    delivery = Delivery(inventory or known_inventory(ledger, "with --inventory"), "l10")
    delivery.record(ledger)
    driver, began = Driver(ledger, delivery, tell), ledger.campaign.event
    take_a_second_look(ledger)
    if not obstacles(ledger.campaign):
        driver.to_count = {server.host for server in deliverable(ledger.campaign)}
    with driver.passing_signals_on():
        driver.drive(only_a_census=True)
    campaign = ledger.campaign
    if in_the_way := obstacles(campaign):
        return in_the_way
    unseen = [
        server.host
        for server in deliverable(campaign)
        if not any(
            result in ("clean", "pass") and campaign.runs[campaign.reports[id].run].began > began
            for id, result in server.reports.items()
        )
    ]
    unlisted = [host for host in unseen if host not in delivery.inventory.attributes]
    if unlisted:
        return [f"The inventory no longer lists {listed(unlisted)}; put it back, or retire it."]
    return [f"The last census did not vouch for {listed(unseen)}."] * bool(unseen)
