"""Traffic among the server's GPUs, over NVLink where they have it."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.nvlink import (
    AllReduceResults,
    PairCopies,
    run_all_reduce,
    run_pair_copies,
)


@pytest.fixture(scope="module")
def pairs(gpus: Gpus) -> PairCopies:
    return run_pair_copies(gpus)


@pytest.fixture(scope="module")
def all_reduce(gpus: Gpus) -> AllReduceResults:
    return run_all_reduce(gpus)


@pytest.mark.gate("pairs.errors")
def test_pair_copies_arrive_whole(pairs: PairCopies, gate: Gate) -> None:
    """Copies from every GPU to every other are compared, bit for bit, where they arrive."""
    gate.check_pairs(pairs.wrong)


@pytest.mark.gate("pairs.bandwidth")
def test_pair_copy_speed(pairs: PairCopies, gate: Gate) -> None:
    """One pair at a time. A slow row or column of the matrix blames one GPU."""
    gate.check_pairs(pairs.speed, what="between GPUs")


@pytest.mark.gate("all_reduce.errors")
def test_all_reduce_is_exact(all_reduce: AllReduceResults, gate: Gate) -> None:
    """Sums of integers, renewed every time, come out exactly right on every rank."""
    gate.record("checked", all_reduce.checked, "sums")
    gate.check(all_reduce.wrong)


@pytest.mark.gate("all_reduce.bandwidth")
def test_all_reduce_speed(all_reduce: AllReduceResults, gate: Gate) -> None:
    """Bus bandwidth, as nccl-tests defines it."""
    gate.check(all_reduce.bus_bandwidth, what="of all-reduce bus bandwidth")
