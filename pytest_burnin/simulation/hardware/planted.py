"""The faults that are planted in a simulated part, and how far each has got by now."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_burnin.launch.messages import Message
from pytest_burnin.simulation.clock import Clock


class Planted(NamedTuple):
    fault: str
    size: float
    at: float  # seconds of the run


def planted_in(model: Message, level: str, slot: int | None = None) -> list[Planted]:
    """In one slot, or anywhere in the server.

    A slot holds the faults of its GPU and its port, and those of the server and all that it shares.
    """
    return [
        Planted(fault["fault"], fault["size"] or 0, fault["at"])
        for fault in model["faults"]
        if fault["level"] <= level and (slot is None or slot in fault["gpus"])  # l10 < l11
    ]


class SimulatedPart:
    """All of this follows from the time alone, so it agrees between the agents of one run."""

    def __init__(self, planted: list[Planted], clock: Clock) -> None:
        self.planted = planted
        self.clock = clock

    def begun(self, fault: str) -> list[Planted]:
        return [p for p in self.planted if p.fault == fault and p.at <= self.clock.elapsed]

    def has(self, fault: str) -> bool:
        return bool(self.planted and self.begun(fault))

    def first_of(self, fault: str, after: float = -math.inf) -> float:
        times = (p.at for p in self.planted if p.fault == fault and p.at > after)
        return min(times, default=math.inf)

    def size_of(self, fault: str) -> float:
        """Of the latest to have begun, or zero."""
        return max(self.begun(fault), key=lambda p: p.at).size if self.has(fault) else 0

    def left_by(self, fault: str) -> float:
        """The share of a speed that is left."""
        return 1 - self.size_of(fault) / 100

    def count_of(self, fault: str) -> int:
        """Its events so far, for a fault that has them all at once."""
        return int(sum(p.size or 1 for p in self.begun(fault))) if self.planted else 0

    def accrued(self, fault: str, period: float) -> int:
        """Its events so far, for a fault whose size is so many in `period` seconds."""
        return int(sum(p.size * (self.clock.elapsed - p.at) / period for p in self.begun(fault)))
