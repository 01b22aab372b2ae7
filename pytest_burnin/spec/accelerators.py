"""What a server's discovery shows of its accelerators. The agent imports it, so it stays light."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

UNTESTED = "census.untested_accelerators"

_GPUS_OF_A_SMALL_VM = (1, 2, 4)


def gpus_in_sight(found: Mapping[str, Any]) -> int:
    """GPUs that the driver lists or, if it lists none, that are there all the same."""
    return len(found["gpus"]) or len(found["on_bus"]) or len(found["device_files"])


def untested_accelerators(found: Mapping[str, Any]) -> list[str]:
    """The signs of accelerators that no check can reach."""
    traces = [] if gpus_in_sight(found) else found["traces_of_gpus"]
    return [*found["other_accelerators"], *traces]


def is_part_of_a_board(found: Mapping[str, Any]) -> bool:
    """Whether it is a virtual machine of a size in Fabric Manager's guide.

    A virtual machine does not start with a device missing.
    """
    gpus = found["gpus"]
    if len(gpus) != len(found["on_bus"]) or len(gpus) not in _GPUS_OF_A_SMALL_VM:
        return False
    return found["virtual"] or all(gpu["passed_through"] for gpu in gpus)
