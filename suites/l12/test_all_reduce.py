"""One verified ring all-reduce across the cluster. Faulty servers are found and excluded."""

import pytest

from pytest_burnin import Burnin, Cluster, Gate
from pytest_burnin.checks.collectives import CollectiveResults, run_collective


@pytest.fixture(scope="module")
def all_reduce(cluster: Cluster, burnin: Burnin) -> CollectiveResults:
    return run_collective(cluster, "cluster.all_reduce", burnin.selected_gates)


@pytest.mark.gate("cluster.all_reduce.errors")
def test_all_reduce_is_exact(all_reduce: CollectiveResults, gate: Gate) -> None:
    """Sums of integers over the whole cluster, renewed every time, come out exactly right."""
    gate.record("checked", all_reduce.checked, "sums")
    gate.check(all_reduce.wrong)


@pytest.mark.gate("cluster.transport")
def test_transport(all_reduce: CollectiveResults, gate: Gate) -> None:
    """The data went over RDMA, and did not fall back to TCP in silence."""
    gate.note(*all_reduce.transports)
    gate.check(all_reduce.detours)


@pytest.mark.gate("cluster.all_reduce.efficiency")
def test_all_reduce_speed(all_reduce: CollectiveResults, gate: Gate) -> None:
    """Bus bandwidth, as a share of the bound that follows from the profile's network."""
    gate.record("bus_bandwidth", all_reduce.bus_bandwidth, "GB/s")
    gate.note(*all_reduce.arithmetic)
    gate.check(all_reduce.efficiency)
