"""Pages beside the runner, in a thread with its own view of the ledger, so that neither waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pytest_burnin.campaign.paging.pager import Pager
from pytest_burnin.campaign.paging.settings import Settings
from pytest_burnin.ledger.book import Ledger
from pytest_burnin.spec.errors import SpecError

_LOOK_SECONDS = 5.0
_LONGEST_REST = 300.0
_LAST_ROUND_SECONDS = 45.0


class PagingThread:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        # Imported late, so that a runner that pages nobody does not wait for Apprise.
        from pytest_burnin.campaign.paging.destinations import destinations_of

        self._destinations, self._dashboard = destinations_of(settings), settings.dashboard
        self._tell = tell
        self._is_ending = threading.Event()
        self._thread: threading.Thread | None = None
        self._rests: dict[str, tuple[float, float]] = {}  # how long and until when, by destination
        self._troubles: set[str] = set()

    def start(self, ledger: Path) -> None:
        self._tell(f"Paging {', '.join(each.name for each in self._destinations)}")
        self._thread = threading.Thread(target=self._watch, args=(ledger,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Sends what is still due."""
        self._is_ending.set()
        if thread := self._thread:
            self._thread = None
            thread.join(_LAST_ROUND_SECONDS)
            if thread.is_alive() or self._rests:
                self._say("Some pages have not been sent; `burnin page` tries again")

    def _watch(self, path: Path) -> None:
        pager = None
        with contextlib.ExitStack() as stack:
            while True:
                is_the_last = self._is_ending.is_set()
                try:
                    if not pager:
                        ledger = stack.enter_context(contextlib.closing(Ledger(path)))
                        pager = Pager(ledger, self._dashboard, time.time)
                    self._go_round(pager, is_the_last)
                except Exception as error:  # days of paging must outlast one bad moment
                    why = error if isinstance(error, SpecError) else repr(error)
                    self._complain({f"Paging failed, and will be tried again: {why}"})
                if is_the_last:
                    return
                self._is_ending.wait(_LOOK_SECONDS)

    def _go_round(self, pager: Pager, is_the_last: bool) -> None:
        now = time.monotonic()
        resting = {name for name, (_, until) in self._rests.items() if until > now}
        able = [each for each in self._destinations if is_the_last or each.name not in resting]
        done = pager.send(able)
        failed = {attempt.destination for attempt in done.attempts if attempt.outcome == "failed"}
        for name in (each.name for each in able):
            last, _ = self._rests.pop(name, (0.0, 0.0))
            if name in failed:
                rest = min(_LONGEST_REST, 2 * last or _LOOK_SECONDS)
                self._rests[name] = (rest, now + rest)
        for attempt in done.attempts:
            if attempt.outcome == "sent":
                self._say(str(attempt))
        down = {f"Pages to {name} are failing, and will be tried again" for name in self._rests}
        self._complain(down | ({done.problem} - {""}))

    def _complain(self, troubles: set[str]) -> None:
        """Reports each problem once, for as long as it lasts."""
        for trouble in sorted(troubles - self._troubles):
            self._say(trouble)
        self._troubles = troubles

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a lost terminal
            self._tell(line)
