"""Verified traffic among a server's GPUs: every pair, and an all-reduce."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

from pytest_burnin.gates.p2p_matrix import peer_groups
from pytest_burnin.results.faults import CannotJudge, Fault, NotApplicable
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.crash_attribution import Coupling
from pytest_burnin.targets.gpus import Gpu, Gpus, PerGpu, share_a_board
from pytest_burnin.targets.workload_run import SET_UP_SECONDS


def _require_two(gpus: Gpus) -> None:
    if len(gpus) < 2:
        raise NotApplicable("it takes two GPUs")


def _raise_faults(results: PerGpu[Any]) -> None:
    if faults := [f for v in results.values() if isinstance(v, Fault) for f in v.findings]:
        raise Fault.of(faults)


def _never_arrives(route: dict[str, Any]) -> bool:
    """Every other copy that is dropped looks right, since two patterns alternate."""
    return bool(route["direct"] and route["lost"] == route["wrong"] >= route["copies"] // 2 > 0)


class PairCopies:
    def __init__(self, gpus: Gpus) -> None:
        _require_two(gpus)
        durations, self._host = gpus.access.durations, gpus.access.connection.host
        self._has_fabric = bool(gpus.access.device.fabric)
        bridged = [each["nvlinks"] > 0 for each in gpus.access.watch.gpus.values()] == [True] * 2
        self._all_on_nvlink = share_a_board(gpus.access) or bridged
        self._faults: dict[Gpu, Fault] = {}
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        routes: dict[tuple[Gpu, Gpu], dict[str, Any]] = {}
        for group in peer_groups(list(gpus), self._has_fabric):
            results, _ = Gpus(gpus.access, group).load(
                "pytest_burnin.checks.pcie.workload:pair_copies",
                {"seconds": durations.pair_copies},
                timeout=2 * len(group) ** 2 * durations.pair_copies + SET_UP_SECONDS,
                hang_after=durations.hang_after,
                coupling=Coupling.ONE_DRIVES_ALL,
            )
            self._faults = {g: v for g, v in results.items() if isinstance(v, Fault)} | self._faults
            for route in next(filter(None, results.without_faults().values()), []):
                pair = by_uuid[route["from"]], by_uuid[route["to"]]
                if pair not in routes or route["wrong"]:
                    routes[pair] = route
        if routes:
            gpus.access.observer.evidence.table("pair-matrix", _matrix(routes))
        self._routes = {p: route for p, route in routes.items() if not self._faults.keys() & p}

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

    def _cells(self, read: Callable[[dict[str, Any]], Any]) -> dict[Any, Any]:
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


def _matrix(routes: dict[tuple[Gpu, Gpu], dict[str, Any]]) -> list[dict[str, object]]:
    gpus = list(dict.fromkeys(source for source, _ in routes))

    def cell(route: dict[str, Any] | None) -> str:
        if route is None:
            return ""
        return number(route["speed"]) + f" ({route['wrong']} wrong)" * bool(route["wrong"])

    return [{"GB/s from": a.name, **{b.name: cell(routes.get((a, b))) for b in gpus}} for a in gpus]


class AllReduce:
    def __init__(self, gpus: Gpus) -> None:
        device, durations = gpus.access.device, gpus.access.durations
        self._is_whole = len(gpus) == device.count
        if device.kind == "cpu" and device.count == 1:
            gpus = gpus.processors(2)
        _require_two(gpus)
        self._results, _ = gpus.load(
            "pytest_burnin.checks.nvlink.workload:all_reduce",
            {"seconds": durations.all_reduce, "meeting": f"all-reduce-{uuid.uuid4().hex}"},
            timeout=durations.all_reduce + SET_UP_SECONDS,
            hang_after=durations.hang_after,
            coupling=Coupling.TOGETHER,
        )

    @property
    def checked(self) -> int | None:
        return min((r["sums"] for r in self._results.without_faults().values()), default=None)

    @property
    def wrong(self) -> Any:
        """A sum that one rank spoils reaches the others, so only a lone witness is blamed."""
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
            return Reading(1, f"{seen}, and which one spoilt it is not isolated: {first}")
        _raise_faults(self._results)
        return 0

    @property
    def bus_bandwidth(self) -> float | Unmeasured:
        _raise_faults(self._results)
        if not self._is_whole:
            raise NotApplicable("its limit is for all of the server's GPUs")
        speeds = [result["speed"] for result in self._results.without_faults().values()]
        return Unmeasured("a wrong sum ended it early") if None in speeds else float(min(speeds))
