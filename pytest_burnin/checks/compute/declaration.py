"""Verified matmuls in every number type, and the last short load of L12."""

from pytest_burnin.checks.power.declaration import HOLD_AND_STEP
from pytest_burnin.diagnosis.measurements.mismatches import Matmuls
from pytest_burnin.loads import SITE_ORDER, Load, Setting, Sizing

BURN = "pytest_burnin.checks.compute.workload:burn"
SAVE_PRODUCT = "pytest_burnin.checks.compute.workload:save_product"
COMPARE_PRODUCT = "pytest_burnin.checks.compute.workload:compare_product"
ROUND_SECONDS = 15.0
_SET_UP_SECONDS_PER_TYPE = 5  # proving the known answers


class Burnt(Matmuls):
    software: str


def _seconds(run: Sizing) -> float:
    """Gates of heat and power alone load every type."""
    has = set(run.profile.device.possible_types)
    types = has & {name.rpartition(".")[2] for name in run.gates if name.startswith("compute.")}
    if not types and any(name.startswith(("thermal.", "power.")) for name in run.gates):
        types = has
    return len(types) * (run.durations.compute_per_type + _SET_UP_SECONDS_PER_TYPE)


LOADS = [
    Load(
        "suites/l10/test_compute.py",
        order=60,
        gates=("compute.", "thermal.", "power."),
        settings=(
            Setting("compute_per_type", gpu="4s 90s 30m", cpu="3s 2m 30m"),
            Setting("speed_window", gpu="1s 2s 10s", cpu="1s 5s 10s", sets="depth"),
        ),
        seconds=_seconds,
        title="compute in each of {types}",
        proven_by=("compute.repeat.",),
        workloads=(BURN, SAVE_PRODUCT, COMPARE_PRODUCT),
        reads={
            "temperature": ("thermal.core", "thermal.above_peers"),
            "memory_temperature": ("thermal.memory",),
            "power_limit": ("power.reached",),
            "power": ("power.reached",),
            "clock_reasons": ("thermal.slowdown", "power.brake", "power.hardware_slowdown"),
        },
    ),
    Load(
        "suites/l12/test_speed.py",
        order=SITE_ORDER + 30,
        gates=("cluster.speed",),
        seconds=lambda run: run.durations.rack_alone,
        workloads=(HOLD_AND_STEP,),
    ),
]
