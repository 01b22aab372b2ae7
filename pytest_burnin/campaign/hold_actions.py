"""Holds that a person places or releases."""

from __future__ import annotations

from pytest_burnin.campaign.lookup import is_a_number
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.holds import cohort_of, failed_in, labels_of
from pytest_burnin.ledger.state import Hold
from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.layer import Level
from pytest_burnin.spec.sheet import attribute_name

_MOST_OFFERED = 12


def place(ledger: Ledger, written: str, repeat: Level | None, by: str, reason: str) -> Hold:
    """Its servers take the level `repeat` again, for longer."""
    with ledger.writing() as campaign:
        label = _label(campaign, written)
        if known := [hold for hold in campaign.open_holds if label in hold.labels]:
            raise SpecError(written, f"hold {known[0].id} is on it already")
        number, size = len(campaign.holds) + 1, len(cohort_of(campaign, label))
        ledger.add(
            "held",
            hold=number,
            labels=[label],
            signature="",
            explanation=f"{by} placed it on {' '.join(label)} (servers: {size:,}): {reason}",
            level=repeat,
            checks=[],
            by=by,
        )
        return campaign.holds[number]


def release(ledger: Ledger, written: str, by: str, reason: str) -> Hold:
    with ledger.writing() as campaign:
        if is_a_number(written):
            found = [h for h in campaign.open_holds if h.id == int(written.removeprefix("#"))]
        else:
            name, _, value = written.partition("=")
            label = (attribute_name(name), value.strip())
            found = [hold for hold in campaign.open_holds if label in hold.labels]
        if not found:
            raise SpecError(f"hold {written}", "no such hold is open; see `burnin hold list`")
        hold = found[0]
        failed = sorted({*hold.failed, *failed_in(campaign, hold.labels[0])})
        ledger.add("released", hold=hold.id, failed=failed, by=by, reason=reason)
        return hold


def _label(campaign: Campaign, written: str) -> tuple[str, str]:
    name, equals, value = written.partition("=")
    name, value = attribute_name(name), value.strip()
    if not equals or not value:
        raise SpecError(repr(written), "write an attribute and its value, like pallet=P-17")
    labels = [labels_of(server) for server in campaign.servers.values()]
    if not (values := {each[name] for each in labels if name in each}):
        fix = likely_meant(name, {key for each in labels for key in each} or ["pallet"])
        raise SpecError(written, f"no server has the attribute {name!r}; {fix}")
    if value not in values:
        some = ", ".join(sorted(values)[:_MOST_OFFERED]) + ", ..." * (len(values) > _MOST_OFFERED)
        raise SpecError(written, f"no server has that {name}; there are {some}")
    return name, value
