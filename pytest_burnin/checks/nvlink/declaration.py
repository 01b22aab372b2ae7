"""Copies between each pair of a server's GPUs, and an all-reduce among them."""

from pytest_burnin.gates.p2p_matrix import peer_groups
from pytest_burnin.loads import SET_UP_SECONDS, Load, Setting, Sizing

PAIR_COPIES = "pytest_burnin.checks.pcie.workload:pair_copies"
ALL_REDUCE = "pytest_burnin.checks.nvlink.workload:all_reduce"
_LEAST_SECONDS_PER_PAIR = 0.5  # its timed copies, over PCIe


def _seconds_for_pairs(run: Sizing) -> float:
    groups = peer_groups(range(run.devices), bool(run.profile.device.fabric))
    paths = sum(len(group) * (len(group) - 1) for group in groups)
    each = max(run.durations.pair_copies, _LEAST_SECONDS_PER_PAIR)
    return paths * each + (len(groups) - 1) * SET_UP_SECONDS


LOADS = [
    Load(
        "suites/l10/test_nvlink.py",
        order=20,
        gates=("pairs.",),
        settings=(Setting("pair_copies", gpu="0.05s 0.5s 10s", cpu="0.05s 0.5s 10s"),),
        seconds=_seconds_for_pairs,
        workloads=(PAIR_COPIES,),
    ),
    Load(
        "suites/l10/test_nvlink.py",
        order=20,
        gates=("all_reduce.",),
        settings=(Setting("all_reduce", gpu="2s 30s 15m", cpu="1s 30s 5m"),),
        seconds=lambda run: run.durations.all_reduce,
        title="all-reduce",
        workloads=(ALL_REDUCE,),
    ),
]
