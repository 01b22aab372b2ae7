"""Steady and worst speed from a series of timed windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_burnin.spec.layer import Device

# A cold GPU boosts until the power cap catches it, so the start of a load flatters it.
_WARM_UP_SHARE = 0.25
_LONGEST_WARM_UP_SECONDS = 60.0
_HUNGRIEST_FIRST = ("bf16", "fp16", "tf32", "fp8", "int8", "fp32", "fp64")


def hungriest_type(device: Device) -> str:
    return next(name for name in _HUNGRIEST_FIRST if name in device.possible_types)


class Window(NamedTuple):
    ended: float  # seconds since the load began
    busy_seconds: float
    operations: float

    @property
    def tflops(self) -> float:
        return self.operations / self.busy_seconds / 1e12


def _after_warm_up(windows: Sequence[Window]) -> list[Window]:
    warm_up = min(windows[-1].ended * _WARM_UP_SHARE, _LONGEST_WARM_UP_SECONDS)
    return [window for window in windows if window.ended > warm_up]


def steady_tflops(windows: Sequence[Window]) -> float:
    steady = _after_warm_up(windows)
    return sum(w.operations for w in steady) / sum(w.busy_seconds for w in steady) / 1e12


def warm_tflops(windows: Sequence[Window]) -> float:
    """Of the second half, so that a short load and a long one are both past their boost."""
    late = [window for window in windows if window.ended > windows[-1].ended / 2]
    return sum(w.operations for w in late) / sum(w.busy_seconds for w in late) / 1e12


def worst_tflops(windows: Sequence[Window]) -> float:
    return min(window.tflops for window in _after_warm_up(windows))
