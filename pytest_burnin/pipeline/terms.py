"""Holds the profile that a person names against a campaign's."""

from __future__ import annotations

from pytest_burnin.ledger import opening
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.plugin.resolving import resolved_for
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.spec.profile import Profile


def profile_named_by(inventory: Inventory) -> str | None:
    return inventory.profile or (inventory.simulation.system if inventory.simulation else None)


def as_it_would_be_frozen(ledger: Ledger, name: str) -> Profile:
    return resolved_for(name, ledger.campaign.profile.device, "the profile")


def require_the_same(
    ledger: Ledger, inventory: Inventory, profile: str | None, length: str | None, seed: int | None
) -> None:
    campaign, where = ledger.campaign, str(ledger.path)
    opening.require_its_terms(campaign, where, length, seed, bool(inventory.simulation))
    if name := profile or profile_named_by(inventory):
        opening.require_its_gates(campaign, where, as_it_would_be_frozen(ledger, name))
