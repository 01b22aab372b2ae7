"""Shows that a long check is alive: a live line on a terminal, a periodic plain line in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_burnin.diagnosis.wording import duration
from pytest_burnin.reports.text import printable

_QUIET_AT_FIRST_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = (10.0, 300.0)  # it grows with the run, so that a night stays readable


@dataclass
class Activity:
    target: str
    test: str
    since: float
    text: str = ""

    def describe(self) -> str:
        module = self.test.partition("::")[0].rpartition("/")[2]
        doing = self.text or self.test.partition("::")[2]
        line = f"{self.target} {module} {duration(time.time() - self.since)}: {doing}"
        return printable(line).replace("\n", " ")


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        self._live = sys.stdout.isatty() and getattr(self._terminal, "hasmarkup", False)
        self._drawn = ""
        self._began = self._last_logged = time.monotonic()

    def show(self, activities: Sequence[Activity]) -> None:
        long_running = [a for a in activities if time.time() - a.since > _QUIET_AT_FIRST_SECONDS]
        if not long_running or self._terminal is None:
            return
        more = f" (and {len(activities) - 1} more)" if len(activities) > 1 else ""
        line = long_running[0].describe() + more
        now = time.monotonic()
        shortest, longest = _LOG_INTERVAL_SECONDS
        if self._live:
            self._draw(line)
        elif now - self._last_logged >= min(max((now - self._began) / 10, shortest), longest):
            self._last_logged = now
            self._terminal.ensure_newline()
            if self._terminal._tw.width_of_current_line:
                self._terminal.line("")
            self._terminal.line(f"[burn-in] {line}")
            self._terminal.flush()

    def _draw(self, line: str) -> None:
        """On the line below pytest's dots; the cursor then goes back to where pytest left it."""
        if line != self._drawn:
            self._drawn = line
            writer = self._terminal._tw
            writer.flush()
            column = writer.width_of_current_line + 1
            _write(f"\n{line[: writer.fullwidth - 1]}\x1b[K\x1b[A\x1b[{column}G")

    def clear(self) -> None:
        if self._drawn:
            self._drawn = ""
            _write("\x1b[J")


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
