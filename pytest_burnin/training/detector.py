"""Decides whether a loss or a gradient norm is a spike. Arithmetic on the host only.

Small batches give heavy tails and warm-up gives trends, so a z-score would misfire. A value
is instead held against the largest upward jump that the run has lately shown.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import median
from typing import Any

LEVEL_STEPS = 20
JUMP_STEPS = 1000
# The newest jumps do not count, or a blow-up over a few steps would raise its own limit.
LAG = 5
# GradScaler halves its scale each time, so by then the scale is not the reason.
MOST_OVERFLOWS = 30


def not_finite(name: str) -> str:
    return f"the {name} is not finite"


class Series:
    def __init__(self, least_jump: float) -> None:
        self._least_jump = least_jump  # as a share of the level, for runs with next to no noise
        self.recent: deque[float] = deque(maxlen=LEVEL_STEPS)
        self.jumps: deque[float] = deque(maxlen=JUMP_STEPS)

    def add(self, value: float) -> None:
        if self.recent:
            self.jumps.append(value - min(list(self.recent)[-LAG:]))
        self.recent.append(value)

    def limit(self, tolerance: float) -> float:
        if len(self.recent) < LEVEL_STEPS:
            return math.inf
        level, jumps = median(self.recent), list(self.jumps)[:-LAG]
        jump = max(max(jumps), self._least_jump * abs(level))
        # A short history has not shown its tail yet.
        caution = 1 + LEVEL_STEPS / len(jumps)
        return level + tolerance * caution * jump if jump > 0 else math.inf


class Detector:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self.reset()

    def reset(self) -> None:
        self._series = {"loss": Series(0.05), "gradient norm": Series(0.5)}
        self._overflows = 0

    def spike(self, loss: float, norm: float | None) -> str | None:
        """What is wrong with these values, if anything. Learns nothing from them."""
        for (name, series), value in zip(self._series.items(), (loss, norm), strict=True):
            if value is None:
                continue
            if not math.isfinite(value):
                return not_finite(name)
            if value > (limit := series.limit(self._tolerance)):
                level = median(series.recent)
                return f"the {name} is {value:.4g} (lately {level:.4g}, limit {limit:.4g})"
        return None

    def observe(self, loss: float, norm: float, *, scaled: bool) -> str | None:
        overflow = scaled and not math.isfinite(norm)
        self._overflows = self._overflows + 1 if overflow else 0
        ordinary_overflow = overflow and self._overflows <= MOST_OVERFLOWS
        if seen := self.spike(loss, None if ordinary_overflow else norm):
            return seen
        self._series["loss"].add(loss)
        if not overflow:
            self._series["gradient norm"].add(norm)
        return None

    @property
    def has_a_baseline(self) -> bool:
        return math.isfinite(self._series["loss"].limit(self._tolerance))

    @property
    def norms_look_clipped(self) -> bool:
        norms = self._series["gradient norm"].recent
        return bool(norms) and max(norms) <= 1.001 * median(norms)

    def state_dict(self) -> dict[str, Any]:
        series = {name: [list(s.recent), list(s.jumps)] for name, s in self._series.items()}
        return {"series": series, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._overflows = state["overflows"]
        for name, (recent, jumps) in state["series"].items():
            self._series[name].recent.extend(recent)
            self._series[name].jumps.extend(jumps)
