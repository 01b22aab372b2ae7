"""gpu-burn."""

from __future__ import annotations

import re
from typing import Any

from pytest_burnin.formats.parser import Parser

_SPEED = re.compile(r"(-?\d{1,20}) \(([^ ()]{1,20}) Gflop/s\)( \(DIED!\))?", re.ASCII)
_ERRORS = re.compile(r"(-?\d{1,20}) {0,3}(\(DIED!\))?", re.ASCII)
_TESTED = re.compile(r"Tested (\d{1,4}) GPUs:", re.ASCII)
_VERDICT = re.compile(r"GPU (\d{1,4}): (OK|FAULTY)\b", re.ASCII)
_PERCENT = re.compile(r"(\d{1,3}\.\d)% {1,3}$", re.ASCII)
_LONGEST_LINE = 20_000
_STALLED_AFTER = 8  # reports from each of the other GPUs


class GpuBurn(Parser):
    kind = "gpu-burn"
    cues = ("proc'd:", " GPUs:", ": FAULTY", "Burning for", "Run length not specified")

    def __init__(self) -> None:
        super().__init__()
        self.last_gflops: list[int] = []
        self.wrong: set[int] = set()  # the counts are reset at each summary, so they are gathered
        self.died: set[int] = set()
        self._tested: int | None = None
        self._verdicts: set[int] = set()
        self._percent = 0.0
        self._abandoned = False
        self._done: dict[int, str] = {}
        self._advances: dict[int, int] = {}  # by all GPUs, since this one last advanced

    @property
    def stalled(self) -> set[int]:
        """gpu-burn repeats a hung GPU's last speed, and calls it OK."""
        others = max(1, len(self._done) - 1)
        return {gpu for gpu, count in self._advances.items() if count > _STALLED_AFTER * others}

    @property
    def gpus(self) -> int:
        return self._tested or max(len(self.last_gflops), max(self._verdicts, default=-1) + 1)

    @property
    def complete(self) -> bool:
        return not self._abandoned and bool(self._tested) and len(self._verdicts) == self._tested

    def feed(self, line: str) -> None:
        if "proc'd:" in line:
            before, _, after = line.partition("proc'd:")
            if match := _PERCENT.search(before[-20:]):
                self._abandoned |= float(match[1]) < self._percent
                self._percent = float(match[1])
            self.recognised, self._tested = True, None
            self._progress(after[:_LONGEST_LINE])
        elif match := _TESTED.search(line):
            self.recognised, self._tested, self._verdicts = True, int(match[1]), set()
            self._percent = 0
        elif match := _VERDICT.search(line):
            self._verdicts.add(int(match[1]))
            if match[2] == "FAULTY":
                self.recognised = True
                self.wrong.add(int(match[1]))
        elif any(cue in line for cue in self.cues[3:]):
            self.recognised = True
        elif "No clients are alive" in line or "Couldn't init a GPU test" in line:
            self._abandoned = True

    def _progress(self, text: str) -> None:
        speeds, whole, rest = text.partition("errors:")
        found = _SPEED.findall(speeds)
        if whole:
            advanced = [gpu for gpu, (done, *_) in enumerate(found) if self._done.get(gpu) != done]
            self._done = {gpu: done for gpu, (done, *_) in enumerate(found)}
            self._advances = {
                gpu: 0 if gpu in advanced else self._advances.get(gpu, 0) + len(advanced)
                for gpu in self._done
            }
            self.last_gflops = [int(speed) if speed.isdigit() else 0 for _, speed, _ in found]
        self.died.update(gpu for gpu, (done, _, died) in enumerate(found) if died or done == "-1")
        for gpu, (count, died) in enumerate(_ERRORS.findall(rest.partition("temps:")[0])):
            if died:
                self.died.add(gpu)
            elif int(count) > 0:
                self.wrong.add(gpu)

    def facts(self) -> dict[str, Any]:
        return {
            "gpus": self.gpus,
            "faulty_gpus": sorted(self.wrong | self.died),
            "last_gflops": self.last_gflops,
        }
