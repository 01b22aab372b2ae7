"""What a server is made of, and which firmware it runs. A pass holds only while that stays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pytest_burnin.diagnosis.hardware.firmware import Image

OF_A_GPU = ("vbios", "inforom")


def host_versions(found: Mapping[str, Any]) -> dict[str, str | None]:
    software = found["software"]
    return {
        "driver": software["driver"],
        "kernel": software["kernel"],
        "bios": found["host"]["bios"],
    }


def all_versions(found: Mapping[str, Any]) -> dict[str, list[str | None]]:
    """The host's one, or one for each GPU."""
    of_the_host = {key: [version] for key, version in host_versions(found).items()}
    return of_the_host | {key: [gpu[key] for gpu in found["gpus"]] for key in OF_A_GPU}


Makeup = dict[str, str]

CHANGED = "server.changed"

_MEMORY = "memory, GiB"
_MEMORY_TOLERANCE = 0.02  # the kernel keeps a little more or less from one boot to the next
_SEEN_AT_L11 = ("bmc", "nic", "nvswitch", "other")
_TRAITS = ("model", *OF_A_GPU)
_GPU_FACTS = ("serial", "uuid", *_TRAITS)


def makeup_of(found: Mapping[str, Any]) -> Makeup:
    """From the agent's discovery. What could not be read is left out."""
    host = found["host"]
    facts = {
        "processor": host["processor"],
        "processor cores": host["cpu_cores"],
        _MEMORY: host["memory_bytes"] and round(host["memory_bytes"] / 2**30, 1),
        "network functions": None if host["nics"] is None else len(host["nics"]),
        "drives": None if host["drives"] is None else len(host["drives"]),
        "bios": host["bios"],
        "driver": found["software"]["driver"],
    }
    for gpu in found["gpus"]:
        if gpu["fault"] or not (place := gpu["module"] or gpu["pci"]):
            continue
        slot = f"GPU module {place}" if gpu["module"] else f"GPU {place}"
        facts |= {f"{slot} {fact}": gpu["name" if fact == "model" else fact] for fact in _GPU_FACTS}
    return {key: str(value) for key, value in facts.items() if value is not None}


def gpus_in(makeup: Makeup) -> dict[str, dict[str, str]]:
    """The facts of the GPU in each slot. A stored key is the slot and the fact's name."""
    gpus: dict[str, dict[str, str]] = {}
    for key, value in makeup.items():
        slot, _, fact = key.rpartition(" ")
        if fact in _GPU_FACTS:
            gpus.setdefault(slot, {})[fact] = value
    return gpus


def firmware_of(images: Iterable[Image]) -> Makeup:
    """What L11 reads, and a census does not."""
    return {
        f"{image.part} firmware": image.version
        for image in images
        if image.version and image.sort.kind in _SEEN_AT_L11
    }


def changes(before: Makeup, now: Makeup) -> list[str]:
    """A part that is missing is no change: it fails the census."""
    changed = [key for key in now if key in before and _differs(key, before[key], now[key])]
    implied = {f"{slot} uuid" for slot in gpus_in(now) if f"{slot} serial" in changed}
    return [f"{key} was {before[key]} and is {now[key]}" for key in changed if key not in implied]


def _differs(key: str, before: str, now: str) -> bool:
    if key == _MEMORY:
        return abs(float(now) - float(before)) > max(0.2, _MEMORY_TOLERANCE * float(before))
    return before != now


def serials_in(makeup: Makeup) -> dict[str, str]:
    """The slot of each GPU, by its serial number. Some virtual GPUs all say 0."""
    serials = {gpu.get("serial", ""): slot for slot, gpu in gpus_in(makeup).items()}
    return {serial: slot for serial, slot in serials.items() if serial.strip("0")}


def traits_of(makeup: Makeup) -> dict[str, str]:
    """What a cohort of servers could share."""
    traits: Makeup = {key: makeup[key] for key in ("driver", "bios", "processor") if key in makeup}
    gpus = gpus_in(makeup).values()
    for trait in _TRAITS:
        if values := {gpu[trait] for gpu in gpus if trait in gpu}:
            traits["gpu" if trait == "model" else trait] = " + ".join(sorted(values))
    return traits
