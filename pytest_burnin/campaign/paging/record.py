"""Who has been told what. It lies beside the ledger, so losing it costs only repeated pages."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from pathlib import Path

from pytest_burnin.campaign.paging.message import Page
from pytest_burnin.ledger.book import beside
from pytest_burnin.spec.errors import SpecError

FORMAT = 1


class Record:
    """Whoever changes it holds the ledger's paging lock."""

    def __init__(self, ledger: Path) -> None:
        self.path = beside(ledger, "pages.json")
        self.problem = ""
        self._told: dict[str, dict[str, str]] = defaultdict(
            dict
        )  # titles, by destination, incident
        self._refused: dict[str, list[str]] = defaultdict(list)  # incidents, the latest last
        self._is_unsaved = False
        self._changing = threading.Lock()

    def read(self) -> None:
        if self._is_unsaved:  # on a full disk, memory is all that keeps pages from repeating
            return self._save()
        self.problem, self._told, self._refused = "", defaultdict(dict), defaultdict(list)
        try:
            data = json.loads(self.path.read_bytes())
            if data["format"] > FORMAT:
                raise SpecError(str(self.path), "a later version wrote it; upgrade pytest-burnin")
            self._told.update({id: dict(its) for id, its in data["told"].items()})
            self._refused.update({id: list(its) for id, its in data["refused"].items()})
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self.problem = f"{self.path} cannot be read, so open alarms are paged again"
        return None

    def told(self, destination: str) -> dict[str, str]:
        return dict(self._told[destination])

    def in_turn(self, destination: str, pages: list[Page]) -> list[Page]:
        """Those that were refused come last, so that one bad page cannot block the rest."""
        places = {incident: place for place, incident in enumerate(self._refused[destination])}
        return sorted(pages, key=lambda page: places.get(page.incident, -1))

    def note(self, destination: str, page: Page, was_taken: bool) -> None:
        with self._changing:
            others = [each for each in self._refused[destination] if each != page.incident]
            self._refused[destination] = others + [page.incident] * (not was_taken)
            if was_taken and page.kind == "page":
                self._told[destination][page.incident] = page.title
            elif was_taken:
                del self._told[destination][page.incident]
            self._save()

    def _save(self) -> None:
        draft = self.path.with_name(f".{self.path.name}.new")
        try:
            with draft.open("w") as file:
                json.dump({"format": FORMAT, "told": self._told, "refused": self._refused}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
            self._is_unsaved, self.problem = False, ""
        except OSError as error:
            self._is_unsaved = True
            self.problem = f"{self.path} cannot be written ({error.strerror}), so pages may repeat"
