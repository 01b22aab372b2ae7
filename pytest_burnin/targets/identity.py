"""A device as a technician would find it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def device_name(identity: Mapping[str, Any]) -> str:
    return f"{identity['kind'].upper()} {identity['index']}"


def describe_device(host: str, identity: Mapping[str, Any]) -> str:
    """As in `gpu017 GPU 5 (module 3, serial 1652823054567, 0000:9b:00.0)`."""
    if "label" in identity:
        return f"{host} {identity['label']}"
    if identity["kind"] == "cpu":
        details = [identity["name"]]
    else:
        module, serial = identity.get("module"), identity.get("serial")
        details = [
            module and f"module {module}",
            serial and f"serial {serial}",
            identity.get("pci"),
        ]
    known = ", ".join(filter(None, details))
    return f"{host} {device_name(identity)}" + (f" ({known})" if known else "")
