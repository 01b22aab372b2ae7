"""A server of three devices, whose processes stay up from one burn-in to the next.

It takes the agent's place, since starting three Pythons for each of thousands of faults would take
hours. The workloads below it, and the checks and gates above it, are the product's.
"""

from __future__ import annotations

import importlib
import inspect
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from bit_faults import FAULTY, SITES, Planting, Striker
from real_checks import NoEvidence, checks_of, judge

from pytest_burnin.plugin.worker_config import Burnin
from pytest_burnin.results.faults import Finding
from pytest_burnin.spec.draft import Draft
from pytest_burnin.targets import gpus
from pytest_burnin.targets.server import Access
from pytest_burnin.workloads import number_types
from pytest_burnin.workloads.number_types import NUMBER_TYPES
from pytest_burnin.workloads.reporter import Reporter

HOST = "server"
SHAPE = number_types.Shape(64, 512)

_COUNT = 3
_IDENTITIES = [
    {"kind": "cpu", "index": n, "uuid": f"CPU-{n}", "name": "CPU"} for n in range(_COUNT)
]
_IN_COMPANY = ("training:train", "all_reduce:all_reduce", "copies:pair_copies")
_ONCE_THROUGH = dict.fromkeys(
    ("compute_per_type", "memory_patterns", "retention_pause", "pcie_copies", "all_reduce"), 0.0
) | {"pair_copies": 1e-9, "memory_size": 4 * 2**20, "training_steps": 12}
_PATIENCE_SECONDS = 120


def _serve(rank: int, line: Connection, barrier: Any, scratch: Path) -> None:
    torch.set_num_threads(1)
    number_types._cpu_shape = lambda _: SHAPE
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(each["uuid"] for each in _IDENTITIES)
    with open(os.devnull, "w") as sys.stdout:
        while True:
            line.send(_run(rank, barrier, scratch, **line.recv()))


def _run(
    rank: int,
    barrier: Any,
    scratch: Path,
    *,
    workload: str,
    arguments: dict[str, Any],
    seed: int,
    at: float,
    striker: Striker | None,
) -> tuple[str, Striker | None]:
    def wait_for_others() -> float:
        if workload.endswith(_IN_COMPANY):
            barrier.wait(_PATIENCE_SECONDS)
        return at

    module, name = workload.split(":")
    function = getattr(importlib.import_module(module), name)
    devices = [f"cpu:{n}" for n in range(_COUNT)]
    offered = {"device": devices[rank], "devices": devices, "rank": rank, "ranks": _COUNT}
    offered |= {"seed": seed, "scratch": scratch}
    offered["report"] = Reporter(lambda _: None, wait_for_others)
    wanted = {key: offered[key] for key in inspect.signature(function).parameters if key in offered}
    with Planting(striker, rank) as planting:
        if striker:
            SITES[striker.fault.site].plant(planting)
        value = function(**wanted, **arguments)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return json.dumps(value), striker


class ThreeDevices:
    def __init__(self, scratch: Path) -> None:
        device = {"count": _COUNT, "types": list(NUMBER_TYPES)}
        (scratch / "site.yaml").write_text(json.dumps({"extends": "generic-gpu", "device": device}))
        profile = Draft("site.yaml", scratch).freeze()
        lengths = {"smoke": profile.lengths["smoke"].model_copy(update=_ONCE_THROUGH)}
        self._profile = profile.model_copy(update={"lengths": lengths})
        self._checks = checks_of(self._profile)
        self._striker: Striker | None = None
        self._healthy: dict[str, str] = {}  # what a device with no fault returned, by its orders
        self._lines = []
        forks = multiprocessing.get_context("fork")
        barrier = forks.Barrier(_COUNT)
        for rank in range(_COUNT):
            ours, theirs = forks.Pipe()
            forks.Process(target=_serve, args=(rank, theirs, barrier, scratch), daemon=True).start()
            theirs.close()
            self._lines.append(ours)
        gpus.WorkloadRun = self._load

    def burn_in(self, gates: Iterable[str], seed: int, striker: Striker | None) -> list[Finding]:
        self._striker = striker
        burnin = Burnin(self._profile, "smoke", seed, tuple(gates))
        observer = SimpleNamespace(evidence=NoEvidence())
        line, watch = SimpleNamespace(host=HOST), SimpleNamespace(gpus={})
        access = Access(line, observer, watch, self._profile, burnin.durations, seed, None)
        vars(access)["found"] = {"software": {"driver": None}}
        devices = gpus.Gpus(access, [gpus.Gpu(access, each) for each in _IDENTITIES])
        fixtures = {"gpus": devices, "burnin": burnin, "evidence": observer.evidence}
        checks = [check for check in self._checks if check.gate in burnin.selected_gates]
        results = list(judge(checks, HOST, self._profile, fixtures))
        assert len(results) == len(burnin.selected_gates), "a gate went unjudged"
        assert all(result.findings or result.outcome == "pass" for result in results)
        return [finding for result in results for finding in result.findings]

    def _load(self, access: Access, identities: list[Any], workload: str, *_: object) -> Any:
        ranks = [identity["index"] for identity in identities]

        def run(arguments: Mapping[str, Any]) -> dict[str, Any]:
            orders = {"workload": workload, "arguments": arguments, "seed": access.seed}
            return {f"CPU-{n}": json.loads(text) for n, text in self._run(ranks, orders).items()}

        return SimpleNamespace(run=run, telemetry=lambda _: None)

    def _run(self, ranks: list[int], orders: dict[str, Any]) -> dict[int, str]:
        """Where devices work apart, a healthy one does not repeat work that it has done."""
        striker, key = self._striker, repr(orders)
        are_apart = len(ranks) == _COUNT and not orders["workload"].endswith(_IN_COMPANY)
        values = {}
        if striker and are_apart:
            values = {n: self._healthy[f"{n}{key}"] for n in ranks if f"{n}{key}" in self._healthy}
        busy, at = [rank for rank in ranks if rank not in values], time.monotonic()
        for rank in busy:
            self._lines[rank].send({**orders, "at": at, "striker": striker})
        returned = []
        for rank in busy:
            values[rank], its_striker = self._lines[rank].recv()
            returned.append(its_striker)
            if striker and are_apart and rank != FAULTY:
                self._healthy[f"{rank}{key}"] = values[rank]
        if striker:
            vars(striker).update(vars(max(returned, key=lambda each: each.seen)))
        return dict(sorted(values.items()))
