"""nvbandwidth's text."""

from __future__ import annotations

import re
from typing import Any

from pytest_burnin.formats.parser import MOST_KEPT, Parser, compiled

_DEVICE = re.compile(r"Device \d{1,4}: .{1,80} \(\w{4,8}:\w\w:\w\w\)")
_RUNNING = re.compile(r"Running \w{1,80}_(ce|sm|tma|copy)\.")
_SUM = re.compile(r"\bSUM (\w{1,100}) \d")
_CELL = re.compile(r"(?<!\S)\d{1,9}\.\d\d(?!\S)", re.ASCII)


class Nvbandwidth(Parser):
    kind = "nvbandwidth"
    cues = ("nvbandwidth Version", "Running ", "checking the pattern", " in expression ")
    troubles = compiled(
        {
            "nvbandwidth.wrong": r"Invalid value when checking the pattern|h_errorFlag == 0",
            "nvbandwidth.died": r"(\[(CUDA_|cuda)\w{1,60}\] .{0,200}?|NVML_ERROR: .{0,200}?|ASSERT)"
            r" in expression ",
        }
    )

    def __init__(self) -> None:
        super().__init__()
        self._devices = 0
        self._speeds: dict[str, list[float]] = {}  # by test, row after row
        self._cells: list[float] | None = None  # of the table of speeds that is being read
        self._running = self._abandoned = self._ran = False

    @property
    def complete(self) -> bool:
        return self._ran and not self._running and not self._abandoned

    def feed(self, line: str) -> None:
        if "nvbandwidth Version" in line or _RUNNING.search(line):
            self._abandoned |= self._running
            self.recognised, self._running = True, "Running" in line
            self._devices *= self._running
        elif self.complains(line) or not self.recognised:
            return
        elif _DEVICE.search(line):
            self._devices += 1
        elif match := _SUM.search(line):
            if self._cells and len(self._speeds) < MOST_KEPT:
                self._speeds[f"{match[1]}_gb_per_s"] = self._cells
            self._running, self._ran, self._cells = False, True, None
        elif "(GB/s)" in line:
            self._running, self._cells = self._running or "(row)" in line, []
        elif self._cells is not None and len(self._cells) < MOST_KEPT:
            self._cells += map(float, _CELL.findall(line))

    def facts(self) -> dict[str, Any]:
        return {"devices": self._devices or None, **self._speeds}
