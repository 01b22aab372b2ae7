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

_SERIAL = " serial"
_MEMORY = "memory, GiB"
_MEMORY_TOLERANCE = 0.02  # the kernel keeps a little more or less from one boot to the next
_SEEN_AT_L11 = ("bmc", "nic", "nvswitch", "other")
_TRAITS = ("model", *OF_A_GPU)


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
        facts |= {slot + _SERIAL: gpu["serial"], f"{slot} uuid": gpu["uuid"]}
        facts |= {f"{slot} model": gpu["name"], **{f"{slot} {key}": gpu[key] for key in OF_A_GPU}}
    return {key: str(value) for key, value in facts.items() if value is not None}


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
    return [
        f"{key} was {before[key]} and is {now[key]}"
        for key in changed
        if key.removesuffix(" uuid") + _SERIAL not in changed
    ]


def _differs(key: str, before: str, now: str) -> bool:
    if key == _MEMORY:
        return abs(float(now) - float(before)) > max(0.2, _MEMORY_TOLERANCE * float(before))
    return before != now


def serials_in(makeup: Makeup) -> dict[str, str]:
    """The slot of each. Some virtual GPUs all say 0."""
    slots = {k.removesuffix(_SERIAL): v for k, v in makeup.items() if k.endswith(_SERIAL)}
    return {serial: slot for slot, serial in slots.items() if serial.strip("0")}


def traits_of(makeup: Makeup) -> dict[str, str]:
    """What a cohort of servers could share."""
    traits: dict[str, str] = {
        key: makeup[key] for key in ("driver", "bios", "processor") if key in makeup
    }
    for trait in _TRAITS:
        values = {v for k, v in makeup.items() if k.startswith("GPU ") and k.endswith(f" {trait}")}
        if values:
            traits["gpu" if trait == "model" else trait] = " + ".join(sorted(values))
    return traits
