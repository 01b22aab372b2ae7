"""Lays out a delivery in racks and pallets, lets a seed place its faults, and writes it down."""

from __future__ import annotations

import json
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from pytest_burnin.spec.errors import writing_to
from pytest_burnin.spec.host_lists import fold

LEAST_SERVERS = 16  # with fewer, the faults leave too few sound partners to isolate a cable
MOST_SERVERS = 1024  # as many as one head has been measured with
# From here on, a pallet that fails but for one server is too unlikely for Fisher's test.
SERVERS_FOR_A_HOLD_BY_ODDS = 32

_IN_A_RACK = _ON_A_PALLET = 8  # or more, to take up the remainder
_LEAST_PALLETS = 4
_UNITS_OF_A_SERVER = 4

PALLET_FAULT = "bad_memory"
# Each is planted once, with what it needs beyond the simulation's defaults.
SINGLE_FAULTS: dict[str, dict[str, str]] = {
    "hot": {"size": "40C"},  # it must slow down: heat alone misses only a provisional limit
    "bit_flip": {},
    "narrow_pcie": {},
    "off_the_bus": {"at": "5.5h"},
    "odd_firmware": {},
    "slow_cable": {},
}


class Place(NamedTuple):
    rack: str
    position: str
    pallet: str


@dataclass(frozen=True)
class Delivery:
    seed: int
    places: dict[str, Place]  # by host
    faults: dict[str, str]  # by host
    bad_pallet: str

    @property
    def holds_by_count(self) -> bool:
        return len(self.places) < SERVERS_FOR_A_HOLD_BY_ODDS


def plan(servers: int, seed: int) -> Delivery:
    chance, places = random.Random(seed), _lay_out(servers)
    bad_pallet = chance.choice(sorted({place.pallet for place in places.values()}))
    on_it = [host for host, place in places.items() if place.pallet == bad_pallet]
    # One is sound, so that the hold has a suspect.
    faults = dict.fromkeys(chance.sample(on_it, len(on_it) - 1), PALLET_FAULT)
    others = [host for host in places if host not in on_it]
    chance.shuffle(others)
    for fault in SINGLE_FAULTS:
        # No rack may lose so many that its firmware has no majority.
        lost = Counter(places[host].rack for host in faults)
        losses = [lost[places[host].rack] for host in others]
        faults[others.pop(losses.index(min(losses)))] = fault
    return Delivery(seed, places, dict(sorted(faults.items())), bad_pallet)


def _lay_out(servers: int) -> dict[str, Place]:
    """Each pallet is spread over several racks, so that the two can be told apart as a cause."""
    racks, pallets = servers // _IN_A_RACK, max(_LEAST_PALLETS, servers // _ON_A_PALLET)
    filled: Counter[int] = Counter()
    places = {}
    for index in range(servers):
        rack = index * racks // servers
        places[_numbered("gpu", index, servers)] = Place(
            _numbered("r", rack, racks),
            f"U{2 + _UNITS_OF_A_SERVER * filled[rack]}",
            _numbered("P-", index % pallets, pallets),
        )
        filled[rack] += 1
    return places


def _numbered(prefix: str, index: int, count: int) -> str:
    return f"{prefix}{index + 1:0{max(2, len(str(count)))}}"


INVENTORY, PROFILE, PLANTED = "cluster.yaml", "profile.yaml", "planted.json"
LEDGER, REPORT, HANDOVER = "ledger.db", "report", "handover"
HOLD_AT = 3

_PROFILE = """\
extends: hgx-h100
campaign:
  # Lower than usual, since so much of this delivery is faulty. Hand-over still takes every server.
  rack_quorum: 25%
  cluster_quorum: 45%
"""
_COUNTING_RULE = f"""\
  # So few servers cannot show by the odds alone that a pallet is bad.
  hold_at: {{pallet: {HOLD_AT}}}
"""


def write_folder(delivery: Delivery, folder: Path) -> None:
    planted = {"servers": delivery.faults, "pallet": delivery.bad_pallet}
    texts = {
        INVENTORY: _inventory(delivery),
        PROFILE: _PROFILE + _COUNTING_RULE if delivery.holds_by_count else _PROFILE,
        PLANTED: json.dumps(planted, indent=2) + "\n",
    }
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x") as file:  # another demo may have got here first
                file.write(text)


def _inventory(delivery: Delivery) -> str:
    faults = []
    for fault in (*SINGLE_FAULTS, PALLET_FAULT):
        hosts = [host for host, its in delivery.faults.items() if its == fault]
        faults.append({"fault": fault, "hosts": fold(hosts), **SINGLE_FAULTS.get(fault, {})})
    data = {
        "profile": PROFILE,
        "simulation": {"system": "hgx-h100", "seed": delivery.seed, "faults": faults},
        "servers": [{"hosts": host, **place._asdict()} for host, place in delivery.places.items()],
    }
    heading = f"# burnin demo --servers {len(delivery.places)} --seed {delivery.seed}\n"
    return heading + yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=100)
