"""Training on each GPU while it is still hot, and across the cluster after the soak."""

from pytest_burnin.checks.collectives.declaration import RankResult
from pytest_burnin.loads import SITE_ORDER, START_SECONDS, Load, Setting, Sizing

TRAIN = "pytest_burnin.checks.training.workload.replay:train"
TRAIN_TOGETHER = "pytest_burnin.checks.training.workload.data_parallel:train_together"
_SECONDS_PER_STEP = {"gpu": 0.4, "cpu": 0.02}

Spike = tuple[str, str, str, list[int]]  # cause, action, message, ranks


class Trained(RankResult):
    """Speeds are in tokens a second."""

    alone: float | None
    tokens_in_a_step: int
    spikes: list[Spike]


def _seconds(run: Sizing) -> float:
    """Without a majority, which takes three, a device may have to train again."""
    steps = run.durations.training_steps * (1 if run.devices > 2 else 2)
    return steps * _SECONDS_PER_STEP[run.profile.device.kind or "gpu"]


LOADS = [
    Load(
        "suites/l10/test_training.py",
        order=70,
        gates=("training.",),
        settings=(Setting("training_steps", gpu="40 600 6000", cpu="60 1000 5000", kind="steps"),),
        seconds=_seconds,
        title="training",
        workloads=(TRAIN,),
    ),
    Load(
        "suites/l12/test_training.py",
        order=SITE_ORDER + 20,
        gates=("cluster.training.",),
        settings=(Setting("cluster_training", gpu="10s 3m 1h", cpu="2s 2m 1h"),),
        seconds=lambda run: run.durations.cluster_training + START_SECONDS,
        title="the cluster's training",
        proven_by=("cluster.training.replicas",),
        workloads=(TRAIN_TOGETHER,),
    ),
]
