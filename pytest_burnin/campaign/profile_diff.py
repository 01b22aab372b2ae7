"""Holds the profile that a person names against a campaign's."""

from __future__ import annotations

from pathlib import Path

from pytest_burnin.ledger import opening
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.plugin.planning.profile_resolver import resolved_for
from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.spec.profile import Profile


def _as_it_would_be_frozen(ledger: Ledger, name: str) -> Profile:
    return resolved_for(name, ledger.campaign.profile.device, "the profile")


def as_an_amendment(ledger: Ledger, name: str) -> Profile:
    """Without the gates that only a later release brought, which would cost every pass."""
    frozen, named = ledger.campaign.profile, _as_it_would_be_frozen(ledger, name)
    if not (shipped := Draft(name, Path()).shipped) or named.device != frozen.device:
        return named
    as_shipped = Draft(shipped, Path()).freeze().gates
    gates = {n: g for n, g in named.gates.items() if n in frozen.gates or g != as_shipped.get(n)}
    return named.model_copy(update={"gates": gates})


def require_the_same(
    ledger: Ledger, inventory: Inventory, profile: str | None, length: str | None, seed: int | None
) -> list[str]:
    """Returns what the person should be told."""
    campaign, where = ledger.campaign, str(ledger.path)
    opening.require_its_terms(campaign, where, length, seed, bool(inventory.simulation))
    if not (name := profile or inventory.profile):
        return []
    named = _as_it_would_be_frozen(ledger, name)
    shipped = Draft(name, Path()).shipped
    if opening.only_the_release_differs(campaign.profile, named, shipped):
        return [f"{shipped} has changed since the campaign opened; its frozen gates are used"]
    is_outdated = any(
        not opening.differences(each, named)
        or opening.only_the_release_differs(each, named, shipped)
        for each in campaign.profiles
    )
    if not profile and is_outdated and opening.differences(campaign.profile, named):
        return [f"{name} is as it was before an amendment; the amended gates are used"]
    opening.require_its_gates(campaign, where, named)
    return []
