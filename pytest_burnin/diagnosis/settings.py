"""Settings that are wrong for a burn-in, each with its fix. None is a reason for a repair."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_burnin.diagnosis import readability

MIG_IS_ON = "MIG is on; turn it off with `nvidia-smi -mig 0` to test the whole GPU"
START_FABRIC_MANAGER = (
    "start it with `systemctl start nvidia-fabricmanager`, at the driver's version "
    "(in an NVL72 rack, it runs on the switch trays)"
)

_FABRIC_COMPLETED = 3


def in_use(processes: Sequence[int]) -> str:
    return f"it is in use by process {', '.join(map(str, processes))}; stop that and run again"


def wrong_ecc(state: Mapping[str, Any]) -> str | None:
    if state["ecc_on"] and state["ecc_on_after_reset"]:
        return None
    if state["ecc_on_after_reset"]:
        return "ECC is off until the next reset; reset the GPU or reboot"
    when = "will be off after the next reset" if state["ecc_on"] else "is off"
    return f"ECC {when}; turn it on with `nvidia-smi -e 1`, and reboot"


def lacks_mig(why_unread: str) -> bool:
    return why_unread in (readability.NOT_SUPPORTED, readability.TOO_OLD)


def wrong_mig(state: Mapping[str, Any]) -> str | None:
    if state["mig_on_after_reset"] and not state["mig_on"]:
        return "MIG will be on after the next reset; turn it off with `nvidia-smi -mig 0`"
    return MIG_IS_ON if state["mig_on"] else None


def changed_power_limit(state: Mapping[str, Any], wanted: float | None) -> str | None:
    limit, expected = state["power_limit"], wanted or state["default_power_limit"]
    if limit is None or expected is None or abs(limit - expected) < 1:
        return None
    whose = "the profile's" if wanted else "its default"
    return (
        f"its power limit is {limit} W, not {whose} {expected:g} W; restore it with "
        f"`nvidia-smi -pl {expected:g}` or in the BMC, or state device.power_limit in the profile"
    )


def unregistered(fabric: Mapping[str, int]) -> str | None:
    if fabric["state"] != _FABRIC_COMPLETED:
        return f"it has not registered with Fabric Manager; {START_FABRIC_MANAGER}"
    if fabric["status"]:
        return f"Fabric Manager refused it (NVML status {fabric['status']}); read its log"
    return None
