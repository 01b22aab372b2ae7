"""The faults that a simulation can plant, and the names of the parts that servers share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pytest_burnin.spec.cabling import short_name
from pytest_burnin.spec.layer import LEVELS, Level

Attributes = Mapping[str, str]


class Size(NamedTuple):
    unit: str
    default: int
    most: int
    whole: bool = False


class Kind(NamedTuple):
    size: Size | None = None
    at: float | None = 0  # when it begins, by default; None if it cannot begin during a run
    part: Literal["gpu", "port", "server", "rack", "switch"] = "gpu"
    level: Level = "l10"  # the first at which it shows, by default
    levels: tuple[Level, ...] = LEVELS  # those that it can be given


_SLOWER = Size("%", 12, 95)
_MUCH_SLOWER = Size("%", 40, 95)
_UNDER_THE_FIRST_LOAD = 10.0  # seconds, so that even a smoke run lasts until then
_WITHIN_ANY_SOAK = 15.0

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
    "weak_supply": Kind(None, 0, "server", "l11", ("l11",)),
    "poor_airflow": Kind(Size("C", 38, 80), 0, "server", "l11", ("l11",)),
    "weak_feed": Kind(None, 0, "rack", "l11", ("l11",)),
    "slow_cable": Kind(_MUCH_SLOWER, 0, "port", "l12", ("l11", "l12")),
    "noisy_cable": Kind(Size("/h", 2000, 10**6), 0, "port", "l12", ("l12",)),
    "slow_switch": Kind(_MUCH_SLOWER, 0, "switch", "l12", ("l12",)),
    "slow_all_reduce": Kind(_MUCH_SLOWER, 0, "server", "l12", ("l11", "l12")),
    "wrong_sum": Kind(None, 0, "server", "l12", ("l11", "l12")),
    "dies_in_soak": Kind(None, _WITHIN_ANY_SOAK, "gpu", "l12", ("l12",)),
}


def amount(written: str, size: Size) -> float:
    digits = "[0-9]+" if size.whole else r"[0-9]+(?:\.[0-9]+)?"
    match = re.fullmatch(rf"({digits}) ?({size.unit}|{size.unit.removesuffix('s')})", written)
    if not match or not 0 < float(match[1]) <= size.most:
        unit = " " * size.whole + size.unit
        raise ValueError(
            f"{written!r} is no size for this fault; write it like {size.default}{unit}, "
            f"above zero and up to {size.most}{unit}"
        )
    return float(match[1])


def plain(name: str) -> str:
    """The same for a name as the inventory writes it and as a failure does."""
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-.")


def rack_of(attributes: Attributes) -> str:
    return plain(attributes.get("rack", "")) or "rack"


def leaf_of(attributes: Attributes) -> str:
    """The switch that all of a modelled server's ports lead to."""
    declared = plain(short_name(attributes.get("leaf", "")))
    return declared or f"leaf-{rack_of(attributes).replace('.', '-')}"
