"""Writes the acceptance report: a page, with JSON and CSV files beside it."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from pytest_burnin.ledger.book import Ledger
from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.reports.handover.facts import gather
from pytest_burnin.reports.handover.page import write_page
from pytest_burnin.reports.handover.sheets import Sheets
from pytest_burnin.reports.writer import replacing


def write_handover(ledger: Ledger, delivered: list[str], folder: Path) -> list[Path]:
    """Returns the files, the page first. It appears last, once all the others are whole."""
    folder.mkdir(parents=True, exist_ok=True)
    campaign, paths = ledger.campaign, []
    with ExitStack() as drafts:

        def create(name: str) -> TextIO:
            paths.append(folder / name)
            return drafts.enter_context(replacing(folder / name))

        page, data = create("acceptance.html"), create("acceptance.json")
        sheets = Sheets(create, campaign.profile, _stamp_in_brief(campaign))
        gathered = gather(ledger, sorted(set(delivered)), sheets.add_measurement)
        sheets.add_the_rest(gathered)
        json.dump(gathered.facts, data, indent=1, allow_nan=False)
        data.write("\n")
        write_page(gathered.facts, campaign.profile, [path.name for path in paths[1:]], page)
    return paths


def _stamp_in_brief(campaign: Campaign) -> str:
    words = {
        "simulated": campaign.simulated,
        "cpu": campaign.profile.device.kind == "cpu",
        campaign.length: campaign.length != "full",
    }
    return " ".join(word for word, applies in words.items() if applies)
