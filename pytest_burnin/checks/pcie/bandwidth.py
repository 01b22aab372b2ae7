"""Verified copies between the host and each GPU, and the link as it was under that traffic."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_burnin.checks.pcie.declaration import Copies
from pytest_burnin.results.common_cause import is_all
from pytest_burnin.results.faults import Finding
from pytest_burnin.results.numbers import counted, number
from pytest_burnin.results.records import Reading, Unmeasured
from pytest_burnin.targets.gpus import Gpu, Gpus, LoadResults, PerGpu, share_a_board

# GB/s of one lane in one direction, after its encoding.
_LANE_SPEEDS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.877}
# Azure's floor for Gen4 x16 is 21 of 31.5 GB/s. Healthy links give 80% to 90%.
_FLOOR_SHARE = 2 / 3

End = Mapping[str, Any]  # of a link: address, max_width, max_generation, width and generation


class Link(NamedTuple):
    generation: int
    width: int

    def __str__(self) -> str:
        return f"Gen{self.generation} x{self.width}"

    @property
    def speed(self) -> float:
        return _LANE_SPEEDS[self.generation] * self.width

    @property
    def floor(self) -> float:
        return round(_FLOOR_SHARE * self.speed, 1)


def _built_for(ends: Sequence[End]) -> Link | None:
    known = [end for end in ends if end["max_width"] and end["max_generation"]]
    if not known:
        return None
    return Link(min(e["max_generation"] for e in known), min(e["max_width"] for e in known))


class PciePath:
    """Only maxima lower a floor. What a link has trained to is what is being judged."""

    def __init__(self, ends: Sequence[End], part_is_known: bool) -> None:
        """`ends` go from the GPU up, two for each link.

        Where the profile knows the part, the maximum that the GPU reports lowers no floor.
        """
        self._above = ends[2:]
        self.shows_its_slot = bool(_built_for(ends[1:2]))
        self._own = _built_for(ends[part_is_known:2])
        upper = (_built_for(ends[first : first + 2]) for first in range(2, len(ends), 2))
        # Copies go no faster than the card's generation, which has a gate of its own.
        card = _built_for(ends[:2])
        first = self._own and card and Link(card.generation, self._own.width)
        self._hops = [link for link in (first, *upper) if link]

    def own_link(self, generation: float, width: float) -> Link | None:
        """What the GPU's link is built for. None if it ran faster, as under a hypervisor."""
        own = self._own
        return own if own and generation <= own.generation and width <= own.width else None

    def slowest_hop(self, copy_speed: float) -> Link | None:
        """A hop that is slower than the copies were is virtual, and is ignored."""
        crossed = (hop for hop in self._hops if copy_speed <= hop.speed)
        return min(crossed, key=lambda hop: hop.speed, default=None)

    @property
    def degraded_uplink(self) -> str | None:
        for lower, upper in zip(self._above[::2], self._above[1::2], strict=False):
            built = _built_for([lower, upper])
            if built and lower["generation"] and lower["width"]:
                trained = Link(lower["generation"], lower["width"])
                if trained.speed < built.speed:
                    return (
                        f"the PCIe switch {lower['address']} above it has trained its uplink to "
                        f"{trained}, and is built for {built}"
                    )
        return None


_WAYS = {"host_to_gpu": "host to GPU", "gpu_to_host": "GPU to host"}
_ALIKE = 0.8  # the worst against the best

Note = Callable[[str], None]


class HostCopies:
    """Reads what the `HOST_COPIES` workload gave on `gpus`."""

    def __init__(self, gpus: Gpus, results: LoadResults) -> None:
        self._identities, self._device = gpus.access.watch.gpus, gpus.access.device
        self._share_a_board = share_a_board(gpus.access)
        self._results, self._seen = results, results.telemetry

    def _path(self, gpu: Gpu) -> PciePath:
        identity = self._identities[gpu.uuid]
        # A virtual machine's ports are made up, and say nothing of the wiring.
        ends = identity["pcie_path"][: 1 if identity["passed_through"] else None]
        return PciePath(ends, bool(self._device.models))

    def _lower_floors(
        self, readings: PerGpu[Any], lower: dict[Gpu, tuple[Link, float]], key: str, note: Note
    ) -> None:
        """A board wires its GPUs alike, so one narrow path on it is a setting or a wrong part."""
        measured = {gpu: each for gpu, each in readings.items() if isinstance(each, Reading)}
        floors = (lower[gpu][1] if gpu in lower else math.inf for gpu in measured)
        widest = max(floors, default=math.inf)
        for gpu, (hop, floor) in lower.items():
            built = f"a PCIe hop to the processor is built for {hop}"
            if self._share_a_board and floor < widest:
                odd = (
                    f"{built}, which is less than for other GPUs of its board; look at the BIOS's "
                    "bifurcation and speed for that port, and at the riser's part number"
                )
                findings = (Finding("error", f"pcie.{key}", odd),)
                readings[gpu] = replace(measured[gpu], findings=findings)
            else:
                note(f"{gpu}: {built}, so its floor is {number(floor)}")
                readings[gpu] = replace(measured[gpu], floor=floor)

    def link(self, key: str, least: float | None, note: Note) -> Any:
        """The lowest `width` or `generation` seen. `least` is the gate's floor."""
        readings: PerGpu[Any] = self._seen.map(lambda s: s.lowest(f"pcie_{key}", "host copies"))
        lower: dict[Gpu, tuple[Link, float]] = {}
        for gpu, value in _numbers(readings).items():
            seen = self._seen.without_faults()[gpu]
            best = (seen.highest(f"pcie_{each}") for each in Link._fields)
            built = self._path(gpu).own_link(*(0 if isinstance(v, Unmeasured) else v for v in best))
            readings[gpu] = Reading(value)
            if built and least and getattr(built, key) < least:
                lower[gpu] = built, getattr(built, key)
        self._lower_floors(readings, lower, key, note)
        # A lone card that has trained below a slot that we can see is that card's, or its riser's.
        is_unseen = not any(self._path(gpu).shows_its_slot for gpu in readings)
        said = "PCIe links ran at " + ("x{}" if key == "width" else "Gen{}")
        return _as_one_if_all_miss(
            readings, least, key, said, self._device.count == 1 and is_unseen
        )

    def speed(self, way: str, least: float | None, note: Note) -> Any:
        readings: PerGpu[Any] = self._results.map(lambda result: float(result[way]["speed"]))
        lower: dict[Gpu, tuple[Link, float]] = {}
        for gpu, speed in _numbers(readings).items():
            # A Grace's copies go over NVLink-C2C, and not over its PCIe link.
            path = PciePath([], True) if self._identities[gpu.uuid]["c2c"] else self._path(gpu)
            fastest = max(route["speed"] for route in self._results.without_faults()[gpu].values())
            if (hop := path.slowest_hop(fastest)) and least and hop.speed < least:
                lower[gpu] = hop, hop.floor
            missed = f"{number(speed)} GB/s from {_WAYS[way]} misses the gate"
            findings: tuple[Finding, ...] = ()
            if uplink := path.degraded_uplink:
                findings = (Finding("fail", f"pcie.{way}", f"{missed}: {uplink}"),)
            elif gpu.numa_node is None or not self._identities[gpu.uuid]["cpus"]:
                doubt = "but the copies could not be bound to its NUMA node, which may be why"
                findings = (Finding("error", f"pcie.{way}", f"{missed}, {doubt}"),)
            readings[gpu] = Reading(speed, findings=findings)
        self._lower_floors(readings, lower, way, note)
        said = f"copies from {_WAYS[way]} ran at about {{}} GB/s"
        return _as_one_if_all_miss(readings, least, way, said, self._device.count == 1)

    @property
    def wrong(self) -> PerGpu[Reading]:
        return self._results.map(_wrong_copies)


def _numbers(readings: PerGpu[Any]) -> dict[Gpu, float]:
    return {gpu: value for gpu, value in readings.items() if isinstance(value, int | float)}


def _as_one_if_all_miss(
    readings: PerGpu[Any], least: float | None, key: str, said: str, one_is_all: bool
) -> Any:
    """GPUs that all miss alike share a cause: the wiring, a setting, or the floor itself."""
    missed = [
        each
        for each in readings.values()
        if isinstance(each, Reading) and each.value < (each.floor or least or 0)
    ]
    if not is_all(len(missed), len(readings), least=1 if one_is_all else 2):
        return readings
    shares = [each.value / (each.floor or least or 1) for each in missed]
    if min(shares) < _ALIKE * max(shares):
        return readings
    worst = min(missed, key=lambda each: each.value)
    whose = "its GPU's" if len(missed) == 1 else f"all {len(missed)} GPUs'"
    message = (
        f"{whose} {said.format(number(worst.value))}, under the floor of "
        f"{number(worst.floor or least or 0)}, so no GPU is blamed; look at the BIOS's PCIe "
        f"settings, the risers and any hypervisor, or lower pcie.{key} if it is wired that way"
    )
    message += "".join(f". For one of them, {each.message}" for each in worst.findings)
    return replace(worst, findings=(Finding("error", f"pcie.{key}", message),))


def _wrong_copies(result: dict[str, Copies]) -> Reading:
    sentences = [
        f"{route['wrong']:,} of {counted(route['copies'], 'transfer')} from {words} arrived "
        f"wrong; {route['damage']}"
        for way, words in _WAYS.items()
        if (route := result[way])["wrong"]
    ]
    return Reading(sum(route["wrong"] for route in result.values()), "; ".join(sentences))
