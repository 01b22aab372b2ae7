import pytest

from pytest_burnin.checks.collectives import run_job


def wrong_sums(device, ranks, report):
    import torch

    ones = torch.ones(1024, 1024, device=device)
    with report.in_collective():
        torch.distributed.all_reduce(ones)
    return int((ones != ranks).sum())


@pytest.mark.gate("site.sums", max=0, unit="wrong jobs")
def test_sums(cluster, gate):
    gate.check(run_job(cluster, gate.name, wrong_sums, timeout=300).wrong)
