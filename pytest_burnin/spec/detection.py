"""Chooses and completes the profile from what was found on a server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_burnin.spec.draft import Draft, shipped_profiles
from pytest_burnin.spec.layer import TYPE_NAMES, TypeName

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
    models = {gpu["name"] for gpu in found["gpus"] if gpu.get("name")}
    for name in shipped_profiles():
        draft = Draft(name, Path())
        if models and models <= set(draft.device.models or ()):
            return draft
    return Draft("generic-gpu", Path())


def complete_device(draft: Draft, found: Mapping[str, Any]) -> None:
    """Fill in the count and the number types, where the profile does not state them."""
    device = draft.device
    if device.kind == "cpu":
        count, types = 1, types_of(None)
    else:
        count = gpus_in_sight(found) or 1
        capabilities = [gpu["capability"] for gpu in found["gpus"] if gpu.get("capability")]
        types = types_of(min(capabilities)) if capabilities else list(TYPE_NAMES)
    draft.device = device.model_copy(
        update={"count": device.count or count, "types": device.types or types}
    )
