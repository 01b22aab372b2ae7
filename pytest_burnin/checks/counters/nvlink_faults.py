"""What happened to one GPU's NVLinks during a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_burnin.diagnosis.telemetry.counter_deltas import Counter
from pytest_burnin.nvidia import settings
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import counted


def link_faults(
    state: Mapping[str, Any],
    flaps: Mapping[str, Counter],
    uncorrected: Mapping[str, Counter],
    another_gpu_is_broken: bool,
) -> list[Finding]:
    """`state` is the GPU's at the end. The counters are by link, for each that was ever up."""
    up = state["nvlinks_up"]
    seen = [("down", link, "went down") for link in flaps if up is not None and int(link) not in up]
    for name, noun, counters in (
        ("flap", "recovery event", flaps),
        ("uncorrected", "uncorrected error", uncorrected),
    ):
        risen = ((link, int(counter.rise)) for link, counter in counters.items() if counter.rise)
        seen += [(name, link, f"had {counted(rise, noun)}") for link, rise in risen]
    findings = [
        Finding("error", f"nvlink.{name}", f"NVLink {link} {what}, maybe for the broken GPU")
        if another_gpu_is_broken
        else Finding(
            "fail", f"nvlink.{name}", f"NVLink {link} {what} during the run; check both ends"
        )
        for name, link, what in seen
    ]
    fabric = state["fabric"]
    if trouble := fabric and (settings.unregistered(fabric) or settings.unhealthy(fabric)):
        findings.append(Finding("error", "fabric.unhealthy", trouble))
    return findings
