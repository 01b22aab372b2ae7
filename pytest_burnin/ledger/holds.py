"""Opens a hold when a failure clusters in a cohort, and knows its suspects."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_burnin.diagnosis.cohorts import Label, Pattern, family_of, patterns
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.state import Failure, Hold, Standing
from pytest_burnin.spec.layer import LEVELS, Level


def labels_of(server: Standing) -> dict[str, str]:
    return server.traits | server.attributes


def _standing_failures(campaign: Campaign) -> Iterable[tuple[str, Failure]]:
    for ticket in campaign.tickets.values():
        if ticket.stands and ticket.kind == "server" and ticket.host:
            yield from ((ticket.host, failure) for failure in ticket.failures)


def patterns_in(campaign: Campaign) -> list[tuple[Level, Pattern]]:
    """Among the servers that each level has passed or failed, whether or not since repaired."""
    failed: dict[Level, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for host, failure in _standing_failures(campaign):
        failed[failure.level][failure.signature].add(host)
    # A repair may have changed the very firmware that the failures share.
    then = {t.host: t.traits for t in reversed(campaign.tickets.values()) if t.traits and t.stands}
    found = []
    for level in (level for level in LEVELS if level in failed):
        servers = {
            host: then.get(host, server.traits) | server.attributes
            for host, server in campaign.servers.items()
            if level in server.judged_at
        }
        found += [(level, p) for p in patterns(servers, failed[level], campaign.rules.hold_at)]
    return found


def look_for_clusters(ledger: Ledger) -> None:
    """One fault trips many gates, so a cohort has one hold, whatever its signatures."""
    campaign = ledger.campaign
    seen: set[Label] = set()
    for level, pattern in patterns_in(campaign):
        labels = set(pattern.labels)
        if pattern.basis == "watch" or labels & seen:
            continue
        seen |= labels
        earlier = [hold for hold in campaign.holds.values() if hold.labels[0] in labels]
        number = next((h.id for h in earlier if not h.released), len(campaign.holds) + 1)
        if known := campaign.holds.get(number):
            if known.by or known.explanation == pattern.sentence:
                continue
        elif set(pattern.failed) <= {host for hold in earlier for host in hold.failed}:
            continue  # a person has answered for these
        ledger.add(
            "held",
            hold=number,
            labels=pattern.labels,
            signature=pattern.signature,
            explanation=pattern.sentence,
            level=level,
            checks=_checks_that_caught(campaign, pattern),
            failed=pattern.failed,
        )


def _checks_that_caught(campaign: Campaign, pattern: Pattern) -> list[str]:
    """The module in which most of them first showed it."""
    modules: dict[str, str] = {}
    for host, failure in _standing_failures(campaign):
        if host in pattern.failed and family_of(failure.signature) == pattern.signature:
            modules.setdefault(host, failure.test.partition("::")[0])
    module = Counter(modules.values()).most_common(1)[0][0]
    # Counters rise only under the loads before them, and a comparison needs what it compares.
    return [] if module.endswith(("/test_counters.py", "/test_fleet.py")) else [module]


def cohort_of(campaign: Campaign, label: Label) -> list[Standing]:
    attribute, value = label
    servers = campaign.servers.values()
    return [s for s in servers if s.attributes.get(attribute, s.traits.get(attribute)) == value]


def failed_in(campaign: Campaign, label: Label) -> list[str]:
    failed = {host for host, _ in _standing_failures(campaign)}
    return [server.host for server in cohort_of(campaign, label) if server.host in failed]


def suspects_of(campaign: Campaign, hold: Hold) -> list[Standing]:
    """Those of its cohort that have passed the level, and have yet to repeat its checks."""
    if hold.released or not hold.level:
        return []
    return [
        server
        for server in cohort_of(campaign, hold.labels[0])
        if server.is_in_play and server.has_passed(hold.level) and server.host not in hold.cleared
    ]
