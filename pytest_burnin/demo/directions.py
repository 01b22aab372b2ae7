"""What the demo says before the run, and the commands that it shows afterwards."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from pytest_burnin.campaign.handover_blockers import obstacles
from pytest_burnin.demo.delivery import (
    HANDOVER,
    HOLD_AT,
    INVENTORY,
    LEDGER,
    PLANTED,
    REPORT,
    Delivery,
)
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.reports.work_order import WorkOrders


def introduction(delivery: Delivery, folder: Path) -> list[str]:
    places = delivery.places.values()
    racks, pallets = len({p.rack for p in places}), len({p.pallet for p in places})
    lines = [
        f"A SIMULATED delivery of {len(places):,} HGX H100 servers, in {racks} racks and from "
        f"{pallets} pallets. Seed {delivery.seed}.",
        "Among them: a hot GPU, a silently wrong one, a narrow PCIe link, odd firmware, a slow "
        "cable, a failure in the sixth hour, and a bad pallet.",
        f"{folder / PLANTED} says where, and the pipeline does not read it.",
    ]
    if delivery.holds_by_count:
        lines.append(
            "So few servers cannot show by the odds that a pallet is bad, so the profile holds "
            f"one at {HOLD_AT} failures (campaign.hold_at)."
        )
    return [*lines, "This is `burnin run` at full length, on a virtual clock.", ""]


class Directions:
    def __init__(self, folder: Path, paging: Collection[str]) -> None:
        """`paging` names the variables that would make a pasted `burnin run` page somebody."""
        self._folder, self._ledger = folder, ("--ledger", folder / LEDGER)
        self._unset = ["env", *(w for name in paging for w in ("-u", name))] if paging else []

    def to_go_on(self) -> list[str]:
        return ["", "The demo did not get to its end. This goes on from here:", self._run()]

    def from_here(self, ledger: Ledger) -> list[str]:
        results = self._folder / REPORT / "allure-results"
        tickets = self._folder / ledger.beside("tickets").name / "allure-results"
        return [
            "",
            *(["Hand-over is refused.", ""] if obstacles(ledger.campaign) else []),
            "To look around:",
            self._burnin("serve") + "  # the dashboard",
            self._burnin("repair", "list"),
            _typed("allure", "serve", results) + "  # every check, if Allure is installed",
            _typed("allure", "serve", tickets) + "  # the open tickets alone",
            "",
            "To take it to hand-over (closing a ticket fixes the simulated part):",
            *self._repairs(ledger),
            *(
                self._burnin("hold", "release", hold.id, "--by", "Demo", "--cause", "dropped")
                for hold in ledger.campaign.open_holds
            ),
            self._run(),
            self._burnin("handover", "--out", self._folder / HANDOVER),
        ]

    def _repairs(self, ledger: Ledger) -> list[str]:
        """Each ticket is closed with the action that it suggests."""
        numbers: dict[str, list[int]] = defaultdict(list)
        for order in WorkOrders(ledger).in_order(ledger.campaign.open_tickets):
            numbers[order.remedy.action].append(order.ticket.id)
        return [
            self._burnin("repair", "done", *sorted(its), "--action", action, "--by", "Demo")
            for action, its in sorted(numbers.items())
        ]

    def _run(self) -> str:
        return _typed(*self._unset, "burnin", "run", self._folder / INVENTORY, *self._ledger)

    def _burnin(self, *words: object) -> str:
        return _typed("burnin", *words, *self._ledger)


def _typed(*words: object) -> str:
    return f"  {shlex.join(map(str, words))}"
