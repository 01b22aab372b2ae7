"""Verified traffic among a server's GPUs: every pair, and an all-reduce."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_burnin.checks.nvlink.declaration import ALL_REDUCE, PAIR_COPIES, PairRoute, Sums
from pytest_burnin.gates.p2p_matrix import peer_groups
from pytest_burnin.results.faults import CannotJudge, Fault, NotApplicable
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.crash_attribution import Coupling
from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu, share_a_board
from pytest_burnin.targets.server import Access
from pytest_burnin.targets.workload_run import SET_UP_SECONDS

_Routes = dict[tuple[Gpu, Gpu], PairRoute]  # by source and target


def _require_two(gpus: Gpus) -> None:
    if len(gpus) < 2:
        raise NotApplicable("it takes two GPUs")


def _raise_faults(results: PerGpu[Any]) -> None:
    if faults := [f for v in results.values() if isinstance(v, Fault) for f in v.findings]:
        raise Fault.of(faults)


def _never_arrives(route: PairRoute) -> bool:
    """Every other copy that is dropped looks right, since two patterns alternate."""
    return bool(route["direct"] and route["lost"] == route["wrong"] >= route["copies"] // 2 > 0)


def run_pair_copies(gpus: Gpus) -> PairCopies:
    """Copy from every GPU to every other that it can reach, one pair at a time."""
    _require_two(gpus)
    access, durations = gpus.access, gpus.access.durations
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    faults: dict[Gpu, Fault] = {}
    routes: _Routes = {}
    for group in peer_groups(list(gpus), bool(access.device.fabric)):
        results = Gpus(access, group).load(
            PAIR_COPIES,
            {"seconds": durations.pair_copies},
            timeout=2 * len(group) ** 2 * durations.pair_copies + SET_UP_SECONDS,
            hang_after=durations.hang_after,
            coupling=Coupling.ONE_DRIVES_ALL,
        )
        faults = {gpu: each for gpu, each in results.items() if isinstance(each, Fault)} | faults
        for route in next(filter(None, results.without_faults().values()), []):
            pair = by_uuid[route["source"]], by_uuid[route["target"]]
            if pair not in routes or route["wrong"]:
                routes[pair] = route
    if routes:
        access.observer.evidence.table("pair-matrix", _matrix(routes))
    return PairCopies(access, routes, faults)


class PairCopies:
    def __init__(self, access: Access, routes: _Routes, faults: dict[Gpu, Fault]) -> None:
        self._host, self._has_fabric = access.connection.host, bool(access.device.fabric)
        bridged = [each["nvlinks"] > 0 for each in access.watch.gpus.values()] == [True] * 2
        self._all_on_nvlink = share_a_board(access) or bridged
        self._routes = {pair: route for pair, route in routes.items() if not faults.keys() & pair}
        self._faults = faults

    @property
    def wrong(self) -> dict[Any, Any]:
        return self._cells(
            lambda route: Reading(
                route["wrong"],
                f"{route['wrong']:,} of {counted(route['copies'], 'transfer')} arrived wrong; "
                f"{route['damage']}",
            )
        )

    @property
    def speed(self) -> dict[Any, Any]:
        routes = self._routes.values()
        if self._has_fabric and routes and not any(route["direct"] for route in routes):
            raise CannotJudge(
                "no GPU can reach another directly, so the copies went through the host; "
                "look at Fabric Manager",
                signature="pairs.no_peer_access",
            )
        return self._cells(lambda route: route["speed"])

    def _cells(self, read: Callable[[PairRoute], Any]) -> dict[Any, Any]:
        """A value for each pair, and a fault for each GPU that has one."""
        cells: dict[Any, Any] = {pair: read(route) for pair, route in self._routes.items()}
        dropped = [pair for pair, route in self._routes.items() if _never_arrives(route)]
        if dropped and not self._all_on_nvlink:
            cells = {pair: cell for pair, cell in cells.items() if pair not in dropped}
            shared = set(dropped[0]).intersection(*dropped)
            where = f"such as from {dropped[0][0].name} to {dropped[0][1].name}"
            if len(shared) == 1:
                where = f"all of them to or from {shared.pop().name}, which may be at fault"
            cells[None] = CannotJudge(
                f"{self._host}: direct copies never arrive on {len(dropped)} of "
                f"{len(self._routes)} paths, {where}; the IOMMU and PCIe ACS do that to good GPUs, "
                "so turn them off in the BIOS, or boot with iommu=pt, and run again",
                signature="setting.peer_access",
                parts=[self._host],
            )
        return cells | self._faults


def _matrix(routes: _Routes) -> list[dict[str, object]]:
    gpus = list(dict.fromkeys(source for source, _ in routes))

    def cell(route: PairRoute | None) -> str:
        if route is None:
            return ""
        return number(route["speed"]) + (f" ({route['wrong']} wrong)" if route["wrong"] else "")

    return [{"GB/s from": a.name, **{b.name: cell(routes.get((a, b))) for b in gpus}} for a in gpus]


def run_all_reduce(gpus: Gpus) -> AllReduceResults:
    """Sum integers over the server's GPUs, and check every sum on every rank."""
    device, durations = gpus.access.device, gpus.access.durations
    ranks = gpus.processors(2) if device.kind == "cpu" and device.count == 1 else gpus
    _require_two(ranks)
    results = ranks.load(
        ALL_REDUCE,
        {"seconds": durations.all_reduce, "meeting": f"all-reduce-{uuid.uuid4().hex}"},
        timeout=durations.all_reduce + SET_UP_SECONDS,
        hang_after=durations.hang_after,
        coupling=Coupling.TOGETHER,
    )
    return AllReduceResults(results, len(gpus) == device.count)


@dataclass(frozen=True)
class AllReduceResults:
    _results: PerGpu[Sums]
    _is_whole: bool  # all of the server's GPUs took part

    @property
    def checked(self) -> int | None:
        return min((r["sums"] for r in self._results.without_faults().values()), default=None)

    @property
    def wrong(self) -> Any:
        """A corrupt input reaches every rank, so only a lone wrong sum blames its rank."""
        results = self._results.without_faults()
        damaged = {gpu: result["damage"] for gpu, result in results.items() if result["damage"]}
        if len(damaged) == 1 and len(results) > 2:
            alone = "it alone got a wrong sum from the all-reduce"
            return self._results.map(
                lambda r: Reading(bool(r["damage"]), f"{alone}: {r['damage']}")
            )
        if damaged:
            seen = f"{len(damaged)} of {len(results)} ranks got a wrong sum from the all-reduce"
            first = next(iter(damaged.values()))
            return Reading(1, f"{seen}, and which one corrupted it is not isolated: {first}")
        _raise_faults(self._results)
        return 0

    @property
    def bus_bandwidth(self) -> float | Unmeasured:
        _raise_faults(self._results)
        if not self._is_whole:
            raise NotApplicable("its limit is for all of the server's GPUs")
        speeds = [result["speed"] for result in self._results.without_faults().values()]
        timed = [speed for speed in speeds if speed is not None]
        return min(timed) if timed == speeds else Unmeasured("a wrong sum ended it early")
