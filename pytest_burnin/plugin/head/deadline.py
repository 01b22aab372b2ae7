"""Holds a check to `check_timeout` where no worker runs it."""

from __future__ import annotations

import signal
from collections.abc import Generator

import pytest

from pytest_burnin.launch.child import TICK_SECONDS, Stopwatch
from pytest_burnin.launch.signals import handling
from pytest_burnin.plugin.planning.markers import is_shipped
from pytest_burnin.results.faults import CannotJudge, Finding
from pytest_burnin.results.numbers import duration


class _Overdue(BaseException):
    """A check's `except Exception` must not swallow it."""


class Deadline:
    """A pytest plugin, for a site's own checks."""

    def __init__(self, seconds: float) -> None:
        self.overran: set[pytest.Item] = set()
        self._seconds = seconds
        problem = f"the check's own code ran on the head for over {duration(seconds)}"
        self.finding = Finding(
            "error", "check.timeout", f"{problem}, which is the profile's check_timeout"
        )

    def _timing(self, item: pytest.Item) -> Generator[None]:
        if is_shipped(item):
            return (yield)
        stopwatch = Stopwatch()

        def on_tick(_number: int, _frame: object) -> None:
            if stopwatch.seconds() > self._seconds:
                raise _Overdue

        try:
            with handling(on_tick, signal.SIGALRM):
                earlier = signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
                try:
                    return (yield)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, *earlier)
        except _Overdue:
            self.overran.add(item)
            raise CannotJudge.of([self.finding]) from None

    pytest_runtest_setup = pytest.hookimpl(wrapper=True)(_timing)
    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup
