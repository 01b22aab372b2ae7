"""How long a server may stay in a stage before somebody is paged."""

from __future__ import annotations

from pytest_burnin.spec.layer import TYPE_NAMES, Length
from pytest_burnin.spec.profile import Profile

_HOUR, _DAY = 3600.0, 86400.0
_USUAL: dict[Length, dict[str, float]] = {
    "smoke": {"l10": _HOUR, "l11": _HOUR, "l12": _HOUR},
    "quick": {"l10": 4 * _HOUR, "l11": 4 * _HOUR, "l12": 4 * _HOUR},
    "full": {"l10": _DAY, "l11": _DAY, "l12": 4 * _DAY},
}
_REPAIR = 5 * _DAY
_LOADS_ALLOWED = 3  # a wait for its turn, the run, and a retry


def stage_limits(profile: Profile, length: Length) -> dict[str, float]:
    """In seconds. A stage that is left out has no limit."""
    its = profile.lengths[length]
    loads = {
        "l10": len(profile.device.types or TYPE_NAMES) * its.compute_per_type + its.memory_patterns,
        "l11": its.rack_hold + its.rack_steps,
        "l12": its.soak + its.cluster_training,
    }
    limits = {key: max(usual, _LOADS_ALLOWED * loads[key]) for key, usual in _USUAL[length].items()}
    stated = [*limits.items(), ("repair", _REPAIR), *(profile.max_time_in_stage or {}).items()]
    return {stage: limit for stage, limit in dict(stated).items() if limit}
