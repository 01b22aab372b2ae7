"""Polls a rack's BMCs and feeds, each from a thread of its own, so that none holds up another."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.spec.profile import Durations

if TYPE_CHECKING:
    from pytest_burnin.targets.group.backend import Backend

Value = TypeVar("Value")

_LONGEST_INTERVAL_SECONDS = 5.0
_LEAST_POLLS_IN_A_HOLD = 10


def poll_interval(durations: Durations) -> float:
    interval = min(_LONGEST_INTERVAL_SECONDS, durations.rack_hold / _LEAST_POLLS_IN_A_HOLD)
    return max(interval, durations.sample_every)


def answer_of(read: Callable[[], Value]) -> Value | CannotJudge:
    """For a background thread, which an exception would end unnoticed."""
    try:
        return read()
    except CannotJudge as problem:
        return problem
    except Exception as error:
        raised = f"Reading it raised {type(error).__name__}."
        return CannotJudge(raised, signature="check.exception")


class Poll(Generic[Value]):
    def __init__(self, read: Callable[[], Value], backend: Backend) -> None:
        self._read, self._backend = read, backend
        self._samples: list[tuple[float, Value]] = []
        self.problem: CannotJudge | None = None  # the latest
        self._stopped = threading.Event()

    @property
    def samples(self) -> list[tuple[float, Value]]:
        """With their times on the monotonic clock."""
        return sorted(self._samples, key=lambda sample: sample[0])

    def once(self) -> Value:
        asked = self._backend.monotonic()
        try:
            value = self._read()
        except CannotJudge as problem:
            self.problem = problem
            raise
        self._samples.append(((asked + self._backend.monotonic()) / 2, value))
        return value

    def start(self, interval: float) -> None:
        self._backend.repeat(self._try, interval, self._stopped)

    def stop(self) -> None:
        """Does not wait for a request that is under way."""
        self._stopped.set()

    def _try(self) -> None:
        if isinstance(answer := answer_of(self.once), CannotJudge):
            self.problem = answer  # the gap in the samples shows too
