"""The inventory's `max_loaded`, kept across runs that overlap."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.spec.inventory import Inventory


class Room:
    def __init__(self, campaign: Campaign, inventory: Inventory) -> None:
        self._caps = inventory.max_loaded
        self._feeds = {server.host: server.feed for server in inventory.servers}
        taken = (host for run in campaign.open_runs for host in run.held)
        self._loaded = Counter(map(self._feeds.get, taken))
        self._total = self._loaded.total()

    def admit(self, groups: Iterable[Sequence[str]], most: float = math.inf) -> list[str]:
        """The hosts of each group that fits whole.

        One that is too large for an idle hall is admitted alone, so that its run says so.
        """
        admitted: list[str] = []
        oversized: Sequence[str] = ()
        for hosts in groups:
            feeds = Counter(map(self._feeds.get, hosts))
            total, per_feed = (cap or math.inf for cap in (self._caps.total, self._caps.per_feed))
            if len(admitted) >= most:
                break
            if self._total + len(hosts) > total or any(
                self._loaded[feed] + count > per_feed for feed, count in feeds.items()
            ):
                oversized = oversized or hosts
                continue
            admitted += hosts
            self._loaded += feeds
            self._total += len(hosts)
        return admitted or ([] if self._total else list(oversized))
