"""The telemetry and the kernel log of one period: a load, or the whole run."""

from __future__ import annotations

from collections import defaultdict, deque

from pytest_burnin.diagnosis.telemetry.series import Series, Summary
from pytest_burnin.launch.messages import Message
from pytest_burnin.launch.protocols.agent import Period
from pytest_burnin.results.clock import Clock

_LINES_KEPT = 5000  # at each end: the first lines hold the cause, the last ones the outcome


class Recording:
    def __init__(self, interval: float, clock: Clock) -> None:
        self.summaries: dict[str, Summary] = defaultdict(Summary)
        self._interval = interval
        self._began = clock.monotonic()
        self._began_by_the_clock = clock.time()
        self._series = Series(interval)
        self._first_lines: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._line_count = 0

    def add_sample(self, uuid: str, at: float, sample: Message, phase: str | None) -> None:
        if at >= self._began:
            self._series.add(at - self._began, uuid, {**sample, "phase": phase})
            if "clock_reasons" in sample:
                self.summaries[uuid].add(sample, phase, self._interval)

    def add_line(self, line: str) -> None:
        self._line_count += 1
        full = len(self._first_lines) >= _LINES_KEPT
        (self._last_lines if full else self._first_lines).append(line)

    def evidence(self, log_problem: str | None) -> Period:
        dropped = self._line_count - len(self._first_lines) - len(self._last_lines)
        lines = [*self._first_lines, *[f"({dropped} lines left out)"] * bool(dropped)]
        lines += self._last_lines
        if log_problem:
            lines.append(f"({log_problem})")
        text = "\n".join(lines) or "The kernel logged nothing in this period."
        return {"telemetry": self._series.rows(self._began_by_the_clock), "kernel_log": text}
