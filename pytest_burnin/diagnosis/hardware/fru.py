"""The unit that a technician takes out, which is often larger than the part that is blamed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_burnin.spec.layer import Device

Component = Literal[
    "gpu", "nvswitch", "firmware", "dimm", "drive", "nic", "supply", "fan", "board", "server",
    "cable", "switch", "power", "rack", "cluster",
]  # fmt: skip

NOT_ISOLATED = "the fault is not isolated to one part of it"

_PLACE = re.compile(r"GPU \d+ \(module (\d+)")
_SUPPLY = re.compile(r"power supply (\S+)")
_FAN = re.compile(r"fan (.+?) has failed")
_SOCKETED = re.compile(r"SXM|HBM3|H200(?! NVL)|\bB[23]00")
# The first that fits a failure's signature, a space and its part.
_COMPONENTS: list[tuple[Component, re.Pattern[str]]] = [
    ("firmware", re.compile(r"(fleet\.)?firmware\.|setting\.firmware ")),
    ("nvswitch", re.compile(r"sxid\.|.* NVSwitch\b")),
    ("gpu", re.compile(r"\S+ (\S+ )?(all GPUs|GPU \S)")),
    ("supply", re.compile(r"rack\.supplies")),
    ("fan", re.compile(r"rack\.fans")),
    ("dimm", re.compile(r"host\.memory|census\.host_memory")),
    ("drive", re.compile(r"drive\.|census\.drives|\S+ \S+ drive ")),
    ("nic", re.compile(r"nic\.|port\.|census\.nics|\S+ \S+ (NIC|port) ")),
    ("board", re.compile(r"host\.(machine_check|processor)|census\.cpu_cores|\S+ \S+ CPU \d")),
    (
        "gpu",
        re.compile(
            r"(fleet\.)?(xid|gpu|ecc|remap|dcgm|nvlink|pairs|all_reduce|compute|memory|training)\."
            r"|census\.(missing_gpus|nvlink)"
        ),
    ),
]


class Unit(NamedTuple):
    component: Component
    name: str
    detail: str = ""


def component_of(signature: str, part: str) -> Component:
    """Of one server. `server` means that it is not isolated."""
    said = f"{signature} {part}"
    return next((component for component, rule in _COMPONENTS if rule.match(said)), "server")


def concerns_the_driver(signature: str, part: str) -> bool:
    """Whether NVIDIA's driver may have logged something about it."""
    component = component_of(signature, part)
    under_load = signature.startswith(("load.", "soak.", "rack.load.", "slowdown.", "server."))
    in_a_collective = ".all_reduce." in signature or ".all_to_all." in signature
    return component in ("gpu", "nvswitch") or (
        component == "server" and (under_load or in_a_collective)
    )


def unit_in_a_server(
    part: str, signatures: Sequence[str], message: str, device: Device, model: str
) -> Unit:
    """`model` is that of its GPUs."""
    components = (component_of(signature, part) for signature in signatures)
    component: Component = next((each for each in components if each != "server"), "server")
    within = part.partition(" ")[2]
    if component in ("gpu", "nvswitch") and device.kind == "cpu":
        component = "board"
    if component in ("gpu", "nvswitch"):
        return Unit(component, *_carrier(component, within, device, model))
    if component == "firmware":
        return Unit(component, "none", f"only its firmware differs: {within or 'see the failure'}")
    if component == "supply":
        return Unit(component, "power supply", ", ".join(_SUPPLY.findall(message)))
    if component == "fan":
        return Unit(component, "fan", ", ".join(_FAN.findall(message)))
    if component == "server":
        return Unit(component, "server", within or NOT_ISOLATED)
    names = {"dimm": "DIMM", "drive": "drive", "nic": "NIC", "board": "processor"}
    return Unit(component, names[component], within or "which one is not isolated")


def _carrier(component: Component, within: str, device: Device, model: str) -> tuple[str, str]:
    module = _PLACE.match(within)
    which = f"module {module[1]}" if module else within.partition(" (")[0]
    if (device.nvlink_domain or 0) > (device.count or 0) or re.search(r"\bGB[23]00", model):
        return "compute tray", f"it holds {which}" if which else "its GPUs are not swapped singly"
    if component == "nvswitch":
        return "HGX baseboard", f"{which or 'the NVSwitch'} is soldered to it"
    if device.fabric or _SOCKETED.search(model):
        alone = "; some vendors swap the module alone" * (within != "all GPUs")
        return "HGX baseboard", f"it holds {which or 'the GPU, which is not isolated'}{alone}"
    return "PCIe card", within or "which one is not isolated"


def shared_unit(component: Component, part: str) -> Unit:
    """Of a ticket that is no one server's."""
    if component == "cable":
        return Unit(component, "cable", "with the transceivers at both of its ends")
    if component == "switch":
        which = re.search(r"\b(?:leaf|switch) (.+)", part)
        return Unit(component, "switch", which[1] if which else "which one is not isolated")
    if component == "power":
        return Unit(component, "rack power", "a feed, a PDU or a power shelf")
    return Unit(component, "not isolated", f"something that the {component}'s servers share")
