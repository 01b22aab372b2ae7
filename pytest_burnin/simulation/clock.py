"""Time that passes only when it is told to."""

from __future__ import annotations

import time

_UPTIME_AT_THE_START = 600.0


class Clock:
    def __init__(self) -> None:
        self.elapsed = 0.0  # seconds of the run
        self._started = time.time()

    def monotonic(self) -> float:
        return uptime(self.elapsed)

    def time(self) -> float:
        return self._started + self.elapsed


def uptime(elapsed: float) -> float:
    return _UPTIME_AT_THE_START + elapsed
