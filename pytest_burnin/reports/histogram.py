"""A gate's values beside its limits, as the dashboard and the hand-over report draw them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_burnin.diagnosis.measurements.limits import describe_limit
from pytest_burnin.spec.profile import GateSpec

_SHORTEST_BAR = 2  # one part in ten thousand must still show


class Axis(NamedTuple):
    """From the value `low` at `left` to the value `high`, which is `width` further on."""

    low: float
    high: float
    left: float
    width: float

    def place(self, value: float) -> float:
        return round(self.left + self.width * _share_of(value, self.low, self.high), 1)

    def bars(self, counts: Sequence[int], tallest: float) -> list[tuple[float, float]]:
        """The left edge and the height of each."""
        step, most = self.width / len(counts), max(counts)
        return [
            (round(self.left + at * step, 1), round(max(_SHORTEST_BAR, tallest * count / most), 1))
            for at, count in enumerate(counts)
            if count
        ]


def limits_of(gate: GateSpec) -> tuple[float | None, float | None]:
    return (None, None) if gate.waived else (gate.min, gate.max)


def limit_in_words(gate: GateSpec) -> str:
    return "waived" if gate.waived else describe_limit(gate.limit) or "none set"


def binned(values: Iterable[float], low: float, high: float, bins: int) -> list[int]:
    counts = [0] * bins
    for value in values:
        counts[min(bins - 1, int(bins * _share_of(value, low, high)))] += 1
    return counts


def _share_of(value: float, low: float, high: float) -> float:
    """Halved, since the span of two finite numbers need not be finite."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5
