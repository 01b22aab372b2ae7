"""Polls a rack's BMCs and feeds, each from a thread of its own, so that none holds up another."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from pytest_burnin.results.faults import CannotJudge

Value = TypeVar("Value")


class Poll(Generic[Value]):
    def __init__(self, read: Callable[[], Value]) -> None:
        self._read = read
        self._samples: list[tuple[float, Value]] = []
        self.problem: CannotJudge | None = None  # the latest
        self._stopped = threading.Event()

    @property
    def samples(self) -> list[tuple[float, Value]]:
        """With their times on the monotonic clock."""
        return sorted(self._samples, key=lambda sample: sample[0])

    def once(self) -> Value:
        asked = time.monotonic()
        try:
            value = self._read()
        except CannotJudge as problem:
            self.problem = problem
            raise
        self._samples.append(((asked + time.monotonic()) / 2, value))
        return value

    def start(self, interval: float) -> None:
        threading.Thread(target=self._repeat, args=[interval], daemon=True).start()

    def stop(self) -> None:
        """It does not wait for a request that is on its way."""
        self._stopped.set()

    def _repeat(self, interval: float) -> None:
        # On ticks that all polls share, so that their readings can be added up.
        while not self._stopped.wait(interval - time.monotonic() % interval):
            try:
                self.once()
            except CannotJudge:
                continue  # the gap shows
            except Exception as error:
                problem = f"Reading it raised {type(error).__name__}."
                self.problem = CannotJudge(problem, signature="check.exception")
