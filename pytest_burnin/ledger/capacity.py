"""What runs that overlap must share: the inventory's `max_loaded`, and the fabric."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.eligibility import by_rack
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.spec.layer import Level


class Room:
    def __init__(self, campaign: Campaign, inventory: Inventory) -> None:
        self._campaign, self._caps = campaign, inventory.max_loaded
        self._feeds = {server.host: server.feed for server in inventory.servers}
        taken = (host for run in campaign.open_runs for host in run.held)
        self._loaded = Counter(map(self._feeds.get, taken))
        self._total = self._loaded.total()

    @property
    def is_empty(self) -> bool:
        return not self._total

    def admit(self, level: Level, hosts: Sequence[str], most: float = math.inf) -> list[str]:
        if level == "l12":
            # Two runs on one fabric would slow each other, and a sound link would be blamed.
            is_taken = any(run.level == level for run in self._campaign.open_runs)
            return [] if is_taken else self._fit([hosts], most)
        racks = by_rack(map(self._campaign.servers.__getitem__, hosts)).values()
        groups = [[server.host for server in each] for each in racks]
        return self._fit(groups if level == "l11" else ([h] for g in groups for h in g), most)

    def _fit(self, groups: Iterable[Sequence[str]], most: float) -> list[str]:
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
