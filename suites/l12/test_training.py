"""Data-parallel training across the cluster, under SpikeGuard. It is the most expensive way to
find a bad part, so it comes after the soak."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.checks.training import ClusterTraining, run_cluster_training


@pytest.fixture(scope="module")
def training(cluster: Cluster) -> ClusterTraining:
    return run_cluster_training(cluster)


@pytest.mark.gate("cluster.training.replicas")
def test_replicas_stay_identical(training: ClusterTraining, gate: Gate) -> None:
    """After every step, every GPU has the same weights, bit for bit."""
    gate.record("checked", training.checked, "steps")
    gate.check(training.differing)


@pytest.mark.gate("cluster.training.spikes")
def test_no_spike_is_the_hardwares(training: ClusterTraining, gate: Gate) -> None:
    """SpikeGuard replays each spike in the loss or the gradients. The replay must not differ."""
    gate.note(*training.spikes_of_the_data)
    gate.check(training.spikes)


@pytest.mark.gate("cluster.training.throughput")
def test_training_speed(training: ClusterTraining, gate: Gate) -> None:
    """Tokens a second in the job, as a share of what the same GPUs train alone."""
    gate.record("in_all", training.tokens_per_second, "tokens/s")
    gate.check(training.throughput)
