"""A campaign's ledger, which several programs read and add to at once."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_burnin.ledger.campaign import Campaign
from pytest_burnin.ledger.file import NO_CAMPAIGN, PATIENCE_SECONDS, LedgerError, LedgerFile
from pytest_burnin.ledger.locks import Lock
from pytest_burnin.ledger.state import RunRecord
from pytest_burnin.results.plain import fields_of
from pytest_burnin.spec.errors import SpecError

to_json = json.JSONEncoder(default=fields_of, separators=(",", ":")).encode


def locate(path: str | os.PathLike[str]) -> Path:
    """Every name of one ledger must lead to the same locks."""
    return Path(os.path.realpath(os.path.expanduser(path)))


class Ledger:
    def __init__(self, path: str | os.PathLike[str], create: bool = False) -> None:
        """Unless it may `create` one, the file must hold a campaign."""
        self.path = locate(path)
        self.file = LedgerFile(self.path, create)
        self.campaign = Campaign()
        if not self.refresh().gates and not create:
            raise SpecError(str(self.path), NO_CAMPAIGN)

    def refresh(self) -> Campaign:
        """Takes in what others have added."""
        campaign = self.campaign
        rows = self.file.ask("SELECT * FROM events WHERE id > ? ORDER BY id", campaign.event)
        for event, moment, kind, body in rows:
            try:
                campaign.apply(event, moment, kind, json.loads(body))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                self.campaign = Campaign()  # or the next refresh would skip this event
                problem = f"its event {event} ({kind}) cannot be understood: {error!r}"
                raise LedgerError(str(self.path), problem) from None
        return campaign

    @contextmanager
    def writing(self, patience: float = PATIENCE_SECONDS) -> Iterator[Campaign]:
        """Nobody else writes meanwhile. All that is added within is kept, or none of it."""
        if self.file.in_transaction:
            yield self.campaign
            return
        before = None
        try:
            with self.file.transaction(patience=patience):
                before = self.refresh().event
                yield self.campaign
        except BaseException:
            if before is not None and before != self.campaign.event:
                self.campaign = Campaign()
                self.refresh()
            raise

    def add(self, event: str, /, **body: Any) -> None:
        with self.writing():
            self.file.insert("events", time.time(), event, to_json(body))
            self.refresh()

    def lock(self, name: str) -> Lock:
        return Lock(self.path, name)

    def lock_of(self, run: int) -> Lock:
        return self.lock(f"run-{run}")

    def beside(self, name: str) -> Path:
        """A folder that belongs to the campaign, as `ledger-runs` to `ledger.db`."""
        return beside(self.path, name)

    def folder_of(self, run: RunRecord | int) -> Path:
        record = self.campaign.runs[run] if isinstance(run, int) else run
        return self.path.parent / record.folder

    def as_stored(self, path: Path) -> str:
        """So that a campaign's folder can be moved."""
        path, home = locate(path), self.path.parent
        return str(path.relative_to(home) if path.is_relative_to(home) else path)

    def close(self) -> None:
        self.file.close()


def beside(ledger: Path, name: str) -> Path:
    return ledger.with_name(f"{ledger.stem}-{name}")
