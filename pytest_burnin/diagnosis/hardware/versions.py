"""The versions that a profile can pin, from the agent's discovery."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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
