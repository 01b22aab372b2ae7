"""One GPU's NVLinks. Field ids are nvml.h's, given as numbers because older bindings lack them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_burnin.diagnosis import permissions
from pytest_burnin.nvidia.nvml.reader import Reader

_UP = (1, 2)  # active, or asleep to save power

_COMMON_SPEED, _LINK_COUNT, _SPEED, _STATE, _EFFECTIVE_BER = 90, 91, 164, 165, 220
_MOST_LINKS_WITHOUT_A_COUNT = 18
# "corrected" includes "replays", so a profile that waives or lacks their gate still caps them.
_THROUGH_HOPPER = {"corrected": (161, 163), "replays": (161,), "flaps": (162,)}
_FROM_BLACKWELL = {
    "corrected": (219,),
    "replays": (219,),
    "flaps": (215,),
    "uncorrected": (*range(206, 213), 221),
}
_BY_THE_OLDER_CALL = {"corrected": (0, 2, 3), "replays": (0,), "flaps": (1,)}


def _states(gpu: Reader) -> list[int | None]:
    count = gpu.field(_LINK_COUNT)
    links = range(_MOST_LINKS_WITHOUT_A_COUNT if count is None else count)
    found = [
        gpu.get("NvLinkState", link) if state is None else state
        for link, state in zip(links, gpu.fields([(_STATE, link) for link in links]), strict=True)
    ]
    while count is None and found and found[-1] is None:
        found.pop()
    return found


def links_up(gpu: Reader) -> list[int]:
    return [link for link, state in enumerate(_states(gpu)) if state in _UP]


def fabric(gpu: Reader) -> dict[str, Any] | None:
    """None unless the GPU registers with Fabric Manager, as it does from Hopper on."""
    info = gpu.fill("GpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t")
    info = info or gpu.fill("GpuFabricInfo", "c_nvmlGpuFabricInfo_t")
    if not info or not info.state:
        return None
    # Older bindings declare the UUID as text, which would end at its first zero.
    uuid = bytes(info)[type(info).clusterUuid.offset :][:16]
    return {
        "state": info.state,
        "status": info.status,
        "health": getattr(info, "healthMask", None),
        "cluster": uuid.hex(),
        "clique": getattr(info, "cliqueId", None),
    }


def link_state(gpu: Reader) -> dict[str, Any]:
    found = _states(gpu)
    unreadable = None in found or (not found and gpu.field(_LINK_COUNT) is None)
    up = [link for link, state in enumerate(found) if state in _UP]
    state = gpu.noted("nvlinks_up", None if unreadable else up)
    # A link that is asleep may give no speed.
    speeds = [speed for speed in gpu.fields([(_SPEED, link) for link in up]) if speed]
    slowest = min(speeds, default=0) or gpu.field(_COMMON_SPEED)
    state |= gpu.noted("nvlink_speed", slowest / 1000 if slowest else None)
    rates = [_bit_error_rate(raw) for raw in gpu.fields([(_EFFECTIVE_BER, link) for link in up])]
    worst = max((rate for rate in rates if rate is not None), default=None)
    return state | gpu.noted("nvlink_bit_error_rate", worst)


def _bit_error_rate(raw: int | None) -> float | None:
    if raw is None:
        return None
    mantissa, exponent = raw >> 8 & 0xF, raw & 0xFF
    return 0.0 if exponent == 255 else float(f"{mantissa}e-{exponent}")


def counters(gpu: Reader, links: list[int]) -> dict[str, int | None]:
    """As in `nvlink_flaps.7`."""
    found: dict[str, int | None] = {}
    for link in links:
        for kind, total in _link_counters(gpu, link):
            found |= gpu.noted(f"nvlink_{kind}.{link}", total)
    return found


def _link_counters(gpu: Reader, link: int) -> Iterator[tuple[str, int | None]]:
    for generation in (_THROUGH_HOPPER, _FROM_BLACKWELL):
        if gpu.field((generation["flaps"][0], link)) is not None:
            for kind, fields in generation.items():
                yield kind, _total(gpu, (gpu.field((field, link)) for field in fields))
            return
    for kind, kinds in _BY_THE_OLDER_CALL.items():
        yield kind, _total(gpu, (gpu.get("NvLinkErrorCounter", link, each) for each in kinds))


def _total(gpu: Reader, reads: Iterator[int | None]) -> int | None:
    """Of those that the driver keeps. One that failed for another reason would skew the sum."""
    known = []
    for value in reads:
        if value is not None:
            known.append(value)
        elif gpu.last_problem not in (permissions.NOT_SUPPORTED, permissions.TOO_OLD):
            return None
    return sum(known) if known else None
