"""What the benchmarks share: the device, interleaved timing, and their output."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_burnin.probes.host import processor_name
from pytest_burnin.workloads.reporter import Reporter

SILENT = Reporter(lambda message: None)


def default_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()}, {torch.get_num_threads()} threads"


def rate(work: Callable[[], float], device: torch.device) -> float:
    """What `work` says it did, for each second on the wall clock."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    done = work()
    wait()
    return done / (time.perf_counter() - start)


def compare(
    ours: Callable[[], float], bare: Callable[[], float], pairs: int, device: torch.device
) -> dict[str, float]:
    """Medians over pairs that take turns to go first, after one pair to warm up."""
    timed = []
    for pair in range(pairs + 1):
        order = (ours, bare) if pair % 2 else (bare, ours)
        rates = {work: rate(work, device) for work in order}
        timed.append((rates[ours], rates[bare]))
    ratios = [our_rate / bare_rate for our_rate, bare_rate in timed[1:]]
    return {
        "ours": statistics.median(our_rate for our_rate, _ in timed[1:]),
        "bare": statistics.median(bare_rate for _, bare_rate in timed[1:]),
        "ratio": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
    }


def conclude(
    rows: list[dict[str, Any]], target: float | None, device: torch.device, path: Path | None
) -> int:
    """Print the outcome, save it if asked to, and return the exit code."""
    missed = [row["name"] for row in rows if target and row["ratio"] < target]
    print(f"on {device_name(device)}, torch {torch.__version__}")
    if target:
        print(f"target {target:.0%}: " + (f"MISSED by {', '.join(missed)}" if missed else "met"))
    if path:
        saved = {"device": device_name(device), "target": target, "missed": missed, "rows": rows}
        path.write_text(json.dumps(saved, indent=2))
    return 1 if missed else 0
