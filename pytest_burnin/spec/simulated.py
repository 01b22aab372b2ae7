"""The `simulation` key of an inventory: modelled servers, and the faults planted in them."""

from __future__ import annotations

import bisect
import difflib
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pytest_burnin.spec import host_lists
from pytest_burnin.spec.draft import Draft, shipped_profiles
from pytest_burnin.spec.errors import SpecError, likely_meant
from pytest_burnin.spec.layer import Strict, Text
from pytest_burnin.spec.sheet import column_name
from pytest_burnin.spec.units import Percent, Seconds
from pytest_burnin.spec.yaml_file import Place, YamlFile

Attributes = Mapping[str, str]


class Size(NamedTuple):
    unit: str
    default: int
    most: int
    whole: bool = False


class Kind(NamedTuple):
    size: Size | None = None
    at: float | None = 0  # when it begins, by default; None if it cannot begin during a run


_SLOWER = Size("%", 12, 95)
_UNDER_THE_FIRST_LOAD = 10.0  # seconds, so that even a smoke run lasts until then

KINDS = {
    "slow": Kind(_SLOWER),
    "slow_memory": Kind(_SLOWER),
    "slow_nvlink": Kind(Size("%", 25, 95)),
    "hot": Kind(Size("C", 20, 80)),
    "bit_flip": Kind(),
    "stuck_bit": Kind(),
    "wrong_rounding": Kind(),
    "bad_memory": Kind(Size("words", 1, 10**6, whole=True)),
    "uncorrected_ecc": Kind(at=_UNDER_THE_FIRST_LOAD),
    "narrow_pcie": Kind(Size("lanes", 8, 15, whole=True)),
    "pcie_replays": Kind(Size("/min", 200, 10**6)),
    "nvlink_down": Kind(Size("links", 1, 12, whole=True)),
    "missing": Kind(at=None),
    "odd_firmware": Kind(at=None),
    "hang": Kind(at=_UNDER_THE_FIRST_LOAD),
    "off_the_bus": Kind(at=_UNDER_THE_FIRST_LOAD),
}


@functools.cache
def _gpu_count(profile: str) -> int:
    """Zero for the profile of a part, which describes no whole server."""
    device = Draft(profile, Path()).device
    return (device.kind == "gpu" and device.count) or 0


def _known_system(name: str) -> str:
    if name in shipped_profiles() and _gpu_count(name):
        return name
    systems = filter(_gpu_count, shipped_profiles())
    raise ValueError(f"{name!r} is not a system that is modelled; {likely_meant(name, systems)}")


def _known_kind(name: str) -> str:
    if name not in KINDS:
        raise ValueError(f"{name!r} is not a fault that is modelled; {likely_meant(name, KINDS)}")
    return name


def _gpu_choice(written: object) -> object:
    if written in (None, "all") or re.fullmatch(r"[0-9]{1,4}", str(written)):
        return written
    raise ValueError(f"{written!r} is no GPU; give one number, such as 5, or 'all'")


def _as_host_list(written: object) -> object:
    return ",".join(map(str, written)) if isinstance(written, list) else written


@functools.lru_cache(maxsize=4096)
def _hosts_in(host_list: str) -> frozenset[str]:
    return frozenset(host.lower() for host in host_lists.expand(host_list))


def _amount(written: str, size: Size) -> float:
    digits = "[0-9]+" if size.whole else r"[0-9]+(?:\.[0-9]+)?"
    match = re.fullmatch(rf"({digits}) ?({size.unit}|{size.unit.removesuffix('s')})", written)
    if not match or not 0 < float(match[1]) <= size.most:
        unit = " " * size.whole + size.unit
        raise ValueError(
            f"{written!r} is no size for this fault; write it like {size.default}{unit}, "
            f"above zero and up to {size.most}{unit}"
        )
    return float(match[1])


def _lot(*names: object) -> float:
    """From 0 to 1, and always the same for the same names."""
    digest = hashlib.sha256("/".join(map(str, names)).encode()).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


class PlantedFault(Strict):
    fault: Annotated[Text, AfterValidator(_known_kind)]
    hosts: Annotated[Text | None, BeforeValidator(_as_host_list)] = None
    where: dict[Annotated[Text, AfterValidator(column_name)], Text] = Field(default_factory=dict)
    share: Percent | None = None  # of the servers that match
    gpu: Annotated[int | Literal["all"] | None, BeforeValidator(_gpu_choice)] = None
    size: Text | None = None
    at: Seconds | None = None
    outlasts: Annotated[int, Field(ge=0)] = 0  # so many repairs leave it there

    @field_validator("hosts")
    @classmethod
    def _is_a_host_list(cls, hosts: str | None) -> str | None:
        if hosts:
            _hosts_in(hosts)
        return hosts

    @field_validator("size", "at")
    @classmethod
    def _suits_the_fault(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and (kind := KINDS.get(name := info.data.get("fault", ""))):
            if getattr(kind, str(info.field_name)) is None:
                raise ValueError(f"the fault {name} takes none; remove it")
            if kind.size and info.field_name == "size":
                _amount(value, kind.size)
        return value

    @model_validator(mode="after")
    def _has_a_place(self) -> PlantedFault:
        if not (self.hosts or self.where or self.share):
            raise ValueError(
                f"say which servers have {self.fault}, as in hosts: gpu003, "
                "or where: {pallet: P-17}, or share: 5%"
            )
        return self

    def is_in(self, host: str, attributes: Attributes, seed: int) -> bool:
        host = host.lower()
        return (
            (not self.hosts or host in _hosts_in(self.hosts))
            and self.where.items() <= attributes.items()
            and (not self.share or 100 * _lot(seed, host, self.fault, "share") < self.share)
        )

    def as_planted(self, host: str, seed: int, gpu_count: int) -> dict[str, Any]:
        """With all that was left open settled."""
        kind = KINDS[self.fault]
        drawn = int(gpu_count * _lot(seed, host.lower(), self.fault, "gpu"))
        one = drawn if self.gpu is None else self.gpu
        return {
            "fault": self.fault,
            "gpus": list(range(gpu_count)) if self.gpu == "all" else [one],
            "size": kind.size
            and (_amount(self.size, kind.size) if self.size else kind.size.default),
            "at": self.at or kind.at or 0,
        }


class Repair(Strict):
    """One visit by a technician."""

    of: Text  # a host, a rack or a switch
    replaced: bool = False  # a host's GPUs are then new ones


class Simulation(Strict):
    system: Annotated[Text, AfterValidator(_known_system)] = "hgx-h100"  # a shipped profile
    seed: int = 0
    faults: list[PlantedFault] = Field(default_factory=list)
    repairs: list[Repair] = Field(default_factory=list)

    def require_known(self, servers: Mapping[str, Attributes], where: str) -> None:
        """Raises `SpecError` for a fault that is planted in none of `servers`."""
        hosts = {host.lower() for host in servers}
        for index, fault in enumerate(self.faults):
            for key, problem in self._mistakes(fault, servers, hosts):
                raise SpecError(_line_of(("faults", index, key), where), problem)

    def _mistakes(
        self, fault: PlantedFault, servers: Mapping[str, Attributes], hosts: set[str]
    ) -> Iterator[tuple[str, str]]:
        count = _gpu_count(self.system)
        if isinstance(fault.gpu, int) and fault.gpu >= count:
            yield "gpu", f"{self.system} has no GPU {fault.gpu}; use 0 to {count - 1}, or 'all'"
        if fault.hosts and (strangers := sorted(_hosts_in(fault.hosts) - hosts)):
            fix = _nearest(strangers[0], hosts, "list it under 'servers'")
            yield "hosts", f"the inventory has no {host_lists.fold(strangers):.200}; {fix}"
        for name, value in fault.where.items():
            values = {attributes[name] for attributes in servers.values() if name in attributes}
            if not values:
                names = {name for attributes in servers.values() for name in attributes}
                fix = _nearest(name, names, "give it to some under 'servers'")
                yield "where", f"no server has a {name!r}; {fix}"
            if value not in values:
                fix = _nearest(value, values, f"use one such as {min(values)!r}")
                yield "where", f"no server's {name} is {value!r}; {fix}"
        if not any(fault.is_in(*server, self.seed) for server in servers.items()):
            fix = "raise its share, or change the seed" if fault.share else "none fits every key"
            yield "share", f"{fault.fault} is planted in no server; {fix}"

    def only(self, servers: Mapping[str, Attributes]) -> Simulation:
        """The same models of `servers`, with nothing said of any other."""
        faults = [
            fault.model_copy(update={"hosts": fault.hosts and ",".join(hosts)})
            for fault in self.faults
            if (hosts := [host for host in servers if fault.is_in(host, servers[host], self.seed)])
        ]
        return self.model_copy(update={"faults": faults})

    def model_of(self, host: str, attributes: Attributes) -> dict[str, Any]:
        """As JSON, for the agent that stands in for `host`."""
        visits = [repair for repair in self.repairs if repair.of.lower() == host.lower()]
        faults = [
            fault.as_planted(host, self.seed, _gpu_count(self.system))
            for fault in self.faults
            if fault.is_in(host, attributes, self.seed) and len(visits) <= fault.outlasts
        ]
        return {
            "host": host,
            "system": self.system,
            "seed": self.seed,
            "faults": faults,
            "replacements": sum(visit.replaced for visit in visits),
        }


def _nearest(word: str, known: set[str], otherwise: str) -> str:
    """In any letter case. Comparing with each name of a large fleet would take seconds."""
    as_written = {name.lower(): name for name in known}
    ranked = sorted(as_written)
    place = bisect.bisect(ranked, word.lower())
    close = difflib.get_close_matches(word.lower(), ranked[max(0, place - 500) : place + 500], n=1)
    return f"did you mean {as_written[close[0]]!r}?" if close else otherwise


def _line_of(place: Place, where: str) -> str:
    """`where` is the `file:line` of the whole simulation."""
    file = Path(where.rpartition(":")[0])
    return YamlFile(file, as_text=True).where(("simulation", *place)) if file.is_file() else where
