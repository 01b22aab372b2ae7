"""The faults that show in two successive samples of a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pytest_burnin.diagnosis.telemetry.hardware_events import Charge
from pytest_burnin.nvidia.throttling import SLOWDOWNS

BY_CHANCE = 1  # corrected ECC error, which some GPU of a large fleet will have
_TOO_NEAR_SHUTDOWN = 2  # degrees, in both samples


def alarms(
    uuid: str, before: Mapping[str, Any], now: Mapping[str, Any], fault: Mapping[str, str] | None
) -> Iterator[Charge]:
    """One with no gate stands whatever the profile says."""

    def charge(gate: str, signature: str, text: str, ends_the_load: bool = True) -> Charge:
        return Charge(gate, "fail", signature, text, uuid, ends_the_load=ends_the_load)

    if fault and fault["severity"] == "fail":
        yield charge("", fault["signature"], fault["message"])
    margins = [sample.get("to_shutdown") for sample in (before, now)]
    if all(margin is not None and margin <= _TOO_NEAR_SHUTDOWN for margin in margins):
        text = f"it reached {now['temperature']} C, at the edge of thermal shutdown"
        yield charge("", "thermal.shutdown", f"{text}, so its load was stopped; check its cooling")
    for kind in ("uncorrected", "corrected"):
        was, errors = before.get(f"ecc_{kind}"), now[f"ecc_{kind}"]
        tolerated = BY_CHANCE if kind == "corrected" else 0  # the closing counters judge that one
        if was is not None and errors is not None and errors > max(was, tolerated):
            text = f"its count of {kind} ECC errors rose to {errors} under load"
            yield charge(f"ecc.{kind}", f"ecc.{kind}", text, ends_the_load=kind == "uncorrected")
    for kind, (bits, sentence) in SLOWDOWNS.items():
        if (now["clock_reasons"] or 0) & bits:
            yield charge(f"slowdown.{kind}", f"slowdown.{kind}", sentence.format("a time"), False)
