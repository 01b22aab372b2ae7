"""How far each counter has risen since the run began, and how fast."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

SECOND, MINUTE, HOUR = 1, 60, 3600


@dataclass
class Counter:
    first: float
    last: float
    since: float
    at: float
    rise: float = 0
    readings: int = 1
    current: bool = True  # it was in its part's latest snapshot
    was_reset: bool = False
    peaks: dict[int, float] = field(default_factory=dict)  # by unit of time

    def add(self, value: float, at: float) -> None:
        self.was_reset |= value < self.last
        rise = value if value < self.last else value - self.last
        for unit in (SECOND, MINUTE, HOUR) if rise else ():
            self.peaks[unit] = max(self.peaks.get(unit, 0), _rate(rise, at - self.at, unit))
        self.rise += rise
        self.last, self.at, self.current = value, at, True
        self.readings += 1

    def rate(self, unit: int) -> float:
        """Over the run or over its worst load, so that quiet hours do not dilute a burst."""
        return max(self.peaks.get(unit, 0), _rate(self.rise, self.at - self.since, unit))


def _rate(rise: float, seconds: float, unit: int) -> float:
    """One error in a short run is one an hour, and not sixty."""
    return rise * unit / max(seconds, unit)


@dataclass
class Tally:
    parts: dict[str, dict[str, Counter]] = field(default_factory=dict)
    loads: int = 0

    def add(self, part: str, counters: Mapping[str, float | None], at: float) -> None:
        known = self.parts.setdefault(part, {})
        for counter in known.values():
            counter.current = False
        for name, value in counters.items():
            if value is not None and name in known:
                known[name].add(value, at)
            elif value is not None:
                known[name] = Counter(value, value, at, at)

    def of_kind(self, part: str, kind: str) -> dict[str, Counter]:
        """`nvlink_flaps.7` is of kind `nvlink_flaps`, and is listed under `7`."""
        named = ((name.partition("."), c) for name, c in self.parts.get(part, {}).items())
        return {suffix: counter for (prefix, _, suffix), counter in named if prefix == kind}

    def was_reset(self, part: str) -> bool:
        """One counter that fell shows that those at zero may have been cleared too."""
        return any(counter.was_reset for counter in self.parts.get(part, {}).values())
