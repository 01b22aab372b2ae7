"""How long a server's part in a run can be expected to take, at the most."""

from __future__ import annotations

import math
from collections.abc import Collection

from pytest_burnin.gates.p2p_matrix import peer_groups
from pytest_burnin.spec.layer import TYPE_NAMES, Length, Level
from pytest_burnin.spec.profile import Durations, Profile

_START_AND_END_SECONDS = 45  # the worker, the census and the closing counters
_SET_UP_SECONDS = 15  # of each load: importing torch, opening the GPUs, the snapshots
_SET_UP_SECONDS_PER_TYPE = 5  # proving the known answers
_OVERRUN = 1.05  # a load finishes the round that it is in
_LEAST_SECONDS_PER_PAIR = 0.5  # its timed copies, over PCIe
_SECONDS_PER_TRAINING_STEP = {"gpu": 0.4, "cpu": 0.02}
_LINK_ROUNDS = 3
_DCGM_SECONDS_BY_LEVEL = {1: 30, 2: 11 * 60, 3: 45 * 60, 4: 150 * 60}
_HOST_COPY_GATES = ("pcie.copy_errors", "pcie.width", "pcie.generation", "pcie.host_", "pcie.gpu_")

# For what a profile leaves to the server, a large one is assumed.
_GPUS = 8
_GPU_BYTES, _HOST_BYTES = 192 * 2**30, 2 * 2**40
# A pass of the patterns sweeps the memory about fifty times.
_GPU_BYTES_PER_SECOND, _HOST_BYTES_PER_SECOND = 5e9, 1e9


def seconds_for(profile: Profile, length: Length, gates: Collection[str]) -> float:
    """`gates` are the names of those that are selected and not waived.

    A site's own checks state no duration, so they count as one `check_timeout` in all.
    """
    durations, device = profile.lengths[length], profile.device
    count = device.count or (1 if device.kind == "cpu" else _GPUS)

    def any_of(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in gates)

    has = device.types or TYPE_NAMES
    types = {name.rpartition(".")[2] for name in gates if name.startswith("compute.")} & set(has)
    if not types and any_of("thermal.", "power."):
        types = set(has)

    host_memory = _patterns(
        durations, durations.host_memory_size, _HOST_BYTES, _HOST_BYTES_PER_SECOND
    )
    memory = _patterns(durations, durations.memory_size, _GPU_BYTES, _GPU_BYTES_PER_SECOND)
    groups = peer_groups(range(count), bool(device.fabric))
    paths = sum(len(group) * (len(group) - 1) for group in groups)
    pairs = paths * max(durations.pair_copies, _LEAST_SECONDS_PER_PAIR)
    pairs += (len(groups) - 1) * _SET_UP_SECONDS
    # The steps wait for their turn among servers, and the last step is finished.
    steps = durations.power_steps + (3 + 2) * durations.power_step
    # Without a majority, which takes three, a device may have to train again.
    training_steps = durations.training_steps * (1 if count > 2 else 2)
    training = training_steps * _SECONDS_PER_TRAINING_STEP[device.kind or "gpu"]
    dcgm = profile.gates.get("dcgm.diag")
    loads = [
        (bool(types), len(types) * (durations.compute_per_type + _SET_UP_SECONDS_PER_TYPE)),
        (any_of("training."), training),
        (any_of("memory."), memory),
        (any_of("host.memory_errors"), host_memory),
        (any_of(*_HOST_COPY_GATES), durations.pcie_copies),
        (any_of("pairs.") and count > 1, pairs),
        (any_of("all_reduce."), durations.all_reduce),
        (any_of("steps."), steps),
        (
            any_of("dcgm.") and bool(dcgm and dcgm.has_limit),
            _DCGM_SECONDS_BY_LEVEL[durations.dcgm_level],
        ),
    ]
    shipped = sum(_SET_UP_SECONDS + _OVERRUN * seconds for runs, seconds in loads if runs)
    own = durations.check_timeout if profile.checks.get("l10") else 0
    return _START_AND_END_SECONDS + shipped + own


def seconds_together(
    profile: Profile, level: Level, length: Length, gates: Collection[str], servers: int
) -> float:
    """As `seconds_for`, for a rack or cluster of so many servers in which nothing goes wrong."""
    durations = profile.lengths[length]
    power = servers * (_SET_UP_SECONDS + durations.rack_alone) + durations.rack_hold
    segments = math.ceil(durations.soak / durations.soak_segment)
    loads = {
        ("rack.all_", "cluster.all_", "cluster.transport"): 2 * durations.collective,
        (
            "rack.load.",
            "rack.speed",
            "rack.power",
            "rack.inlet",
            "rack.supplies",
            "rack.fans",
            "rack.event_log",
        ): (power + durations.rack_steps + 5 * durations.power_step),
        ("links.",): _LINK_ROUNDS * 2 * (_SET_UP_SECONDS + durations.link_traffic),
        ("cluster.training.",): durations.cluster_training + _SET_UP_SECONDS,
        ("cluster.speed",): durations.rack_alone,
        ("soak.",): durations.soak + segments * 2 * _SET_UP_SECONDS,
    }
    shipped = sum(
        2 * _SET_UP_SECONDS + _OVERRUN * seconds
        for prefixes, seconds in loads.items()
        if any(name.startswith(prefixes) for name in gates)
    )
    own = durations.check_timeout if profile.checks.get(level) else 0
    return _START_AND_END_SECONDS + shipped + own


def _patterns(durations: Durations, size: float, whole: int, bytes_per_second: float) -> float:
    """`size` is in bytes, or a share of `whole`. The last pass can begin as the time runs out."""
    last_pass = (size * whole if size <= 1 else size) / bytes_per_second
    return durations.memory_patterns + last_pass + 2 * durations.retention_pause
