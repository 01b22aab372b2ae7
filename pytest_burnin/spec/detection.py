"""Chooses and completes the profile from what was found on a server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_burnin.spec.draft import Draft, shipped_profiles
from pytest_burnin.spec.layer import TYPE_NAMES, Device, TypeName

_CPU_TYPES: list[TypeName] = ["fp64", "fp32", "fp16", "bf16", "int8"]
_FIRST_CAPABILITY_WITH = {"tf32": (8, 0), "bf16": (8, 0), "int8": (8, 0), "fp8": (8, 9)}


def types_of(capability: Sequence[int] | None) -> list[TypeName]:
    """The number types of a GPU with this CUDA compute capability, or of a processor for None."""
    if capability is None:
        return _CPU_TYPES
    return [t for t in TYPE_NAMES if tuple(capability) >= _FIRST_CAPABILITY_WITH.get(t, (0, 0))]


def gpus_in_sight(found: Mapping[str, Any]) -> int:
    """GPUs that the driver lists or, if it lists none, that are there all the same."""
    return len(found["gpus"]) or len(found["on_bus"]) or len(found["device_files"])


def detect_profile(found: Mapping[str, Any]) -> Draft:
    if not gpus_in_sight(found):
        return Draft("cpu", Path())
    gpus, count = [gpu for gpu in found["gpus"] if gpu.get("name")], gpus_in_sight(found)
    drafts = (Draft(name, Path()) for name in shipped_profiles())
    fitting = [draft for draft in drafts if gpus and all(map(draft.device.fits, gpus))]
    # Seven GPUs are a board of eight that has lost one, and NVSwitches come only on such a board.
    systems = [
        draft
        for draft in fitting
        if (full := draft.device.count)
        and (full / 2 < count <= full or (found["nvswitches"] and len(found["on_bus"]) < full))
    ]
    parts = [draft for draft in fitting if not draft.device.count]
    return next(iter(systems + parts), None) or Draft("generic-gpu", Path())


def completed_device(device: Device, found: Mapping[str, Any]) -> Device:
    """With what the profile does not state filled in."""
    detected: dict[str, Any] = {"count": 1, "types": types_of(None)}
    if device.kind == "gpu":
        gpus = found["gpus"]
        capabilities = [gpu["capability"] for gpu in gpus if gpu.get("capability")]
        detected = {
            "count": gpus_in_sight(found) or 1,
            "types": types_of(min(capabilities)) if capabilities else list(TYPE_NAMES),
            "nvlinks": max((gpu["nvlinks"] for gpu in gpus), default=0),
            "fabric": bool(found["nvswitches"]) or any(gpu["fabric"] for gpu in gpus),
        }
    unstated = {key: value for key, value in detected.items() if getattr(device, key) is None}
    return device.model_copy(update=unstated)
