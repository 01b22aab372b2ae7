"""Why a GPU lowers its clock, as NVML reports it."""

from __future__ import annotations

# Bits of NVML's clock event reasons. The power cap, 0x4, is normal under load.
SOFTWARE_THERMAL = 0x20
THERMAL, BRAKE, HARDWARE = SOFTWARE_THERMAL | 0x40, 0x80, 0x8
SLOWDOWNS = {
    "thermal": (THERMAL, "heat slowed it for {}; check its cooling"),
    "brake": (BRAKE, "its power brake was on for {}; check the power supplies"),
}
REASON_NAMES = {0x4: "power cap", THERMAL: "thermal", BRAKE: "power brake", HARDWARE: "hardware"}
# The totals that later drivers keep, which miss nothing between samples. That of software thermal
# slowdown rises on a cold GPU too, so the sampler weighs it against the temperature.
SLOWDOWN_TIMES = {"thermal": "hardware_thermal_s", "brake": "brake_s"}

_NEAR_THE_LIMIT = 5  # degrees
# For a GPU that does not state its own: a V100's, the lowest among the parts that we know.
_CORE_LIMIT, _MEMORY_LIMIT = 83, 85


def is_near_its_limit(
    margin: int | None,
    core: int | None,
    core_limit: int | None,
    memory: int | None,
    memory_limit: int | None,
) -> bool:
    """Whether heat can explain software thermal slowdown, which a GB200 also shows when cold.

    `margin` is the driver's T.Limit, which counts down to the nearer of the core's and the
    memory's limits. Unread is never cool.
    """
    if margin is None:
        if core is None:
            return True
        margin, memory_limit = (core_limit or _CORE_LIMIT) - core, memory_limit or _MEMORY_LIMIT
    if memory and memory_limit:
        margin = min(margin, memory_limit - memory)
    return margin <= _NEAR_THE_LIMIT
