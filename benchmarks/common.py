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


class Meter:
    """Adds up work, and the time that it took on the wall clock."""

    def __init__(self, device: torch.device) -> None:
        self._wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        self.seconds = 0.0
        self.work = 0.0

    def __enter__(self) -> None:
        self._wait()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._wait()
        self.seconds += time.perf_counter() - self._start

    @property
    def rate(self) -> float:
        return self.work / self.seconds


def compare(
    run_pair: Callable[[Meter, Meter], None], pairs: int, device: torch.device
) -> dict[str, float]:
    """Medians over pairs of (ours, bare), after one pair to warm up."""
    meters = [(Meter(device), Meter(device)) for _ in range(pairs + 1)]
    for ours, bare in meters:
        run_pair(ours, bare)
    ratios = [ours.rate / bare.rate for ours, bare in meters[1:]]
    return {
        "ours": statistics.median(ours.rate for ours, _ in meters[1:]),
        "bare": statistics.median(bare.rate for _, bare in meters[1:]),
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
