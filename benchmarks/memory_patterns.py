"""Each memory pattern against a bare `copy_` over the same memory.

Both sides count the bytes of the tested region that they read and write, and nothing else.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from common import SILENT, Meter, compare, conclude, default_device

from pytest_burnin.checks.memory.workload import PatternTest, choose_sweeper
from pytest_burnin.workloads import memory_region

GPU_TARGET = 0.80
COPY_REPEATS = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--gibibytes", type=int, help="default: 32 on a GPU that has them, else 1")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device(args.device)
    on_gpu = device.type == "cuda"

    sweeper, kernels = choose_sweeper(device)
    free = memory_region.free_bytes(device)
    gibibytes = args.gibibytes or (min(32, free // 2**31 * 2 - 2) if on_gpu else 1)
    chunks = memory_region.allocate(device, gibibytes * 2**30, free)
    test = PatternTest(chunks, sweeper, seed=1, report=SILENT)
    copies = list(zip(chunks[0::2], chunks[1::2], strict=False))

    def run_pair(run_pattern: Callable[[int], None], ours: Meter, bare: Meter) -> None:
        before = test.bytes_moved
        with ours:
            run_pattern(0)
        ours.work = (test.bytes_moved - before) / 1e9
        with bare:
            for source, target in copies * COPY_REPEATS:
                target.copy_(source)
                bare.work += 2 * source.nbytes / 1e9

    rows = []
    print(f"{gibibytes} GiB, kernels: {kernels}")
    print(f"{'pattern':20}{'ours':>9}{'copy_':>9}  GB/s, ratio (range)")
    for name, run_pattern in test.patterns().items():
        row = compare(functools.partial(run_pair, run_pattern), args.pairs, device)
        rows.append({"name": name, "gibibytes": gibibytes, "kernels": kernels, **row})
        print(
            f"{name:20}{row['ours']:9.1f}{row['bare']:9.1f}  "
            f"{row['ratio']:.1%} ({row['lowest']:.1%} to {row['highest']:.1%})",
            flush=True,
        )
    if test.bad_sweeps:
        raise SystemExit(f"memory read wrong: {test.bad_sweeps[0]}")
    return conclude(rows, GPU_TARGET if on_gpu else None, device, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
