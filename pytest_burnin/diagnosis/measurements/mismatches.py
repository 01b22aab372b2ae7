"""What a wrong matmul or a bad memory word looks like, and how to say it."""

from __future__ import annotations

from typing import Literal, TypedDict

from pytest_burnin.diagnosis.measurements.tflops import Window
from pytest_burnin.results.numbers import counted

Way = Literal["repeat", "known_answer", "vote"]

_DIFFERS_FROM: dict[Way, str] = {
    "repeat": "a repeat of the same matmul",
    "known_answer": "the known answer",
    "vote": "the other devices' result",
}


class WrongElement(TypedDict):
    row: int
    column: int
    expected: str
    actual: str


class Mismatch(TypedDict):
    """One wrong matmul. `samples` holds the first of its `elements` wrong elements."""

    way: Way
    type: str
    time: str
    seed: int
    round: int
    elements: int
    bits: str
    samples: list[WrongElement]


class Matmuls(TypedDict):
    """What one device's verified matmuls in one number type came to."""

    shape: tuple[int, int]
    checked: dict[Way, int]
    wrong: dict[Way, int]
    mismatches: list[Mismatch]
    digests: list[str]  # one for each round
    windows: list[Window]


class BadWord(TypedDict):
    offset: str
    expected: str
    actual: str
    mask: str


class BadSweep(TypedDict):
    """One sweep of memory that read wrong. Offsets are bytes into the tested region."""

    pattern: str
    time: str
    seed: int
    words: int
    bits: str
    samples: list[BadWord]


def describe_mismatch(mismatch: Mismatch) -> str:
    when = f"at {mismatch['time']} (seed {mismatch['seed']}, round {mismatch['round']})"
    against = _DIFFERS_FROM[mismatch["way"]]
    if not mismatch["samples"]:
        return (
            f"{mismatch['type']} matmul differed from {against} {when}, "
            "but not when it was looked at again"
        )
    first = mismatch["samples"][0]
    return (
        f"{mismatch['type']} matmul differed from {against} in "
        f"{counted(mismatch['elements'], 'element')} {when}; first at row {first['row']}, "
        f"column {first['column']}: expected {first['expected']}, got {first['actual']}"
    )


def describe_bad_sweep(sweep: BadSweep) -> str:
    first = sweep["samples"][0]
    return (
        f"{counted(sweep['words'], 'memory word')} read wrong in the {sweep['pattern']} pattern "
        f"at {sweep['time']} (seed {sweep['seed']}), failing bits {sweep['bits']}; first at "
        f"offset {first['offset']}: expected {first['expected']}, got {first['actual']}"
    )
