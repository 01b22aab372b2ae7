"""The census comes first, since a server that fails it takes no load."""

from pytest_burnin.diagnosis.permissions import NO_NVLINKS
from pytest_burnin.loads import Load

LOADS = [
    Load(
        "suites/l10/test_census.py",
        order=0,
        role="census",
        reads={
            "ecc_on": ("setting.ecc",),
            "power_limit": ("setting.power_limit",),
            "default_power_limit": ("setting.power_limit",),
            "processes": ("setting.idle",),
            "memory_bytes": ("census.gpu_memory",),
            "ecc_uncorrected_ever": ("census.lifetime_ecc",),
            "remapped_rows": ("census.remapped_rows", "census.lasting_faults"),
            "nvlinks_up": ("census.nvlinks_down",),
            "nvlink_speed": ("census.nvlink_speed",),
        },
        unreadable=lambda survey, profile: (
            {"census.nvlinks_down": NO_NVLINKS}
            if profile.device.has_only_switches
            and any(not gpu["fault"] for gpu in survey["gpus"].values())
            else {}
        ),
    )
]
