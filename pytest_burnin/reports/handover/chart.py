"""Where a histogram's bars and limits lie. The page draws them, and escapes the labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_burnin.reports.handover.distributions import share_of

_LEFT, _RIGHT, _TALLEST = 12, 228, 26
_SHORTEST = 2  # one part in ten thousand must still show


class Chart(NamedTuple):
    bar_width: float
    bars: list[tuple[float, float]]  # left edge and height
    floor: float | None
    ceiling: float | None


def chart_of(distribution: Mapping[str, Any]) -> Chart:
    histogram = distribution["histogram"]
    counts = histogram["counts"]
    width, most = (_RIGHT - _LEFT) / len(counts), max(counts)

    def place(limit: float | None) -> float | None:
        if limit is None:
            return None
        share = share_of(limit, histogram["from"], histogram["to"])
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    bars = [
        (round(_LEFT + at * width, 1), round(max(_SHORTEST, _TALLEST * count / most), 1))
        for at, count in enumerate(counts)
        if count
    ]
    return Chart(round(width, 1), bars, place(distribution["min"]), place(distribution["max"]))
