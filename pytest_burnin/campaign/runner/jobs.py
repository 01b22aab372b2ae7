"""One pytest command that the driver means to start."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.results.numbers import counted
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.spec.layer import Level

Kind = Literal["turn", "hold", "whole", "census", "resume"]

_FEW_CHECKS: dict[tuple[Kind, Level], tuple[str, ...]] = {
    ("census", "l10"): ("test_census.py", "test_counters.py"),
    ("census", "l11"): ("test_firmware.py", "test_counters.py"),
    ("whole", "l12"): ("test_links.py", "test_all_reduce.py", "test_counters.py"),
}


@dataclass(frozen=True)
class Job:
    kind: Kind
    level: Level
    hosts: tuple[str, ...]
    number: int = 0  # of its hold, or of the run that it resumes
    checks: tuple[str, ...] = ()  # of its hold

    @property
    def selection(self) -> list[str]:
        """The arguments that say what is run, and on which servers."""
        suite = f"suites/{self.level}"
        paths = [f"{suite}/{name}" for name in _FEW_CHECKS.get((self.kind, self.level), ())]
        if self.checks:  # with the modules that read the parts, and the errors that a load causes
            paths = [*self.checks, f"{suite}/test_counters.py"]
            paths += [f"{suite}/test_census.py"] * (self.level == "l10")
        words = list(dict.fromkeys(paths)) or [suite] * (self.kind != "resume")
        words += [f"--burnin-hold={self.number}"] * (self.kind == "hold")
        words += ["--burnin-again"] * (self.kind in ("whole", "census"))
        return [*words, f"--burnin-hosts={fold(self.hosts)}"]

    def __str__(self) -> str:
        level = self.level.upper()
        what = {
            "turn": level,
            "hold": f"{level} for longer, for hold {self.number},",
            "whole": "L11 with the racks whole" if level == "L11" else "one all-reduce",
            "census": "a census" if level == "L10" else "a reading of firmware",
            "resume": f"the rest of {level}",
        }[self.kind]
        return f"{what} on {counted(len(self.hosts), 'server')}, {listed(self.hosts)}"
