"""Writes a delivery down as an ordinary inventory and profile."""

from __future__ import annotations

import json
from pathlib import Path

import yaml

from pytest_burnin.demo.delivery import PALLET_FAULT, SINGLE_FAULTS, Delivery
from pytest_burnin.spec.errors import SpecError
from pytest_burnin.spec.host_lists import fold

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
        PROFILE: _PROFILE + _COUNTING_RULE * delivery.holds_by_count,
        PLANTED: json.dumps(planted, indent=2) + "\n",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x") as file:  # another demo may have got here first
                file.write(text)
    except OSError as error:
        raise SpecError(str(error.filename), f"cannot be written: {error.strerror}") from None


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
