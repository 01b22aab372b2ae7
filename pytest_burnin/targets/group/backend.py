"""Where a rack or cluster stands: the way to its servers, and the clock that they are judged by."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from pytest_burnin.launch.launcher import Launcher
from pytest_burnin.targets.connection import Connection


class Site:
    """A real one. `ModelledSite` has a virtual clock."""

    seconds_between_logins = 0.05  # a jump host drops those that come in a burst

    def connect(
        self, host: str, launcher: Launcher, on_wait: Callable[[float], None], lost_after: float
    ) -> Connection:
        return Connection(host, launcher, on_wait, lost_after)

    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        """For spans that may reach into a resumed run."""
        return time.time()

    def repeat(self, action: Callable[[], None], interval: float, until: threading.Event) -> None:
        """In the background, on ticks that all share, so that their readings can be added up."""

        def keep_on() -> None:
            while not until.wait(interval - time.monotonic() % interval):
                action()

        threading.Thread(target=keep_on, daemon=True).start()

    def catch_up(self) -> None:
        """With the servers, which have all finished some work. Real time needs no help."""
