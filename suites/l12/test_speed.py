"""A last short load on every GPU, since a slow one would set the pace of the customer's jobs."""

import pytest

from pytest_burnin import Cluster, Gate
from pytest_burnin.checks.compute.speed_recheck import LaterSpeed


@pytest.mark.gate("cluster.speed")
def test_still_as_fast_as_its_like(cluster: Cluster, gate: Gate) -> None:
    """Each GPU against its like, by the limits of L10. Catches one that has turned slow since."""
    gate.check(LaterSpeed(cluster, gate.name).under_a_last_load())
