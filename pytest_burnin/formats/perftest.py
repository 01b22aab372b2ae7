"""perftest, such as `ib_write_bw` and `ib_write_lat`."""

from __future__ import annotations

import itertools
import re
from typing import Any

from pytest_burnin.formats.parser import Parser, excerpt, number

_TITLE = re.compile(r"(RDMA_\w{1,9}|Send|Atomic \w{1,20})( \w{1,20}){0,3} (BW|Latency) Test")
_COLUMN = re.compile(r"#\w{1,20}|[^\[\]#]{1,40}\[[^\]]{1,12}\]")
_FAILED = re.compile(
    r"Completion with error|Failed (status|to)|Couldn't|Unable to|state is (Down|Init)"
    r"|Did not detect devices|device \S{1,40} not found|Did not get Message"
)
# perftest's "MB" is 2**20 bytes.
_GIGABITS_IN = {"Gb/sec": 1.0, "MB/sec": 8 * 2**20 / 1e9, "MiB/sec": 8 * 2**20 / 1e9}


class Perftest(Parser):
    kind = "perftest"
    cues = ("BW Test", "Latency Test", "#iterations", "Waiting for client")

    def __init__(self) -> None:
        super().__init__()
        self.rows = 0
        self.peak_gigabits: float | None = None
        self.failure: str | None = None
        self.unknown_unit: str | None = None
        self.complete = False
        self._columns: list[str] = []
        self._rows_at_title = 0

    def feed(self, line: str) -> None:
        if _TITLE.search(line) or "Waiting for client to connect" in line:
            self.recognised, self.complete, self._rows_at_title = True, False, self.rows
        elif "#bytes" in line and "#iterations" in line:
            self.recognised, self.complete, self._rows_at_title = True, False, self.rows
            header = line[line.index("#bytes") :][:1000]
            self._columns = [column.strip() for column in _COLUMN.findall(header)]
        elif "-" * 20 in line:
            self.complete = self.rows > self._rows_at_title
        elif self.recognised and _FAILED.search(line):
            self.failure = self.failure or excerpt(line)
        elif self._columns:
            self._row(line.split())

    def _row(self, words: list[str]) -> None:
        numbers = itertools.takewhile(lambda value: value is not None, map(number, reversed(words)))
        cells = list(numbers)[::-1]
        if len(cells) < max(4, len(self._columns) - 1):
            return
        self.rows += 1
        self.complete = False
        for column, value in zip(self._columns, cells, strict=False):
            if column.startswith("BW average[") and value is not None:
                unit = column[len("BW average[") : -1]
                if unit in _GIGABITS_IN:
                    self.peak_gigabits = max(value * _GIGABITS_IN[unit], self.peak_gigabits or 0)
                else:
                    self.unknown_unit = unit

    def facts(self) -> dict[str, Any]:
        peak = None if self.failure else self.peak_gigabits
        return {"peak_average_gbit_per_s": peak and round(peak, 3)}
