"""Each GPU's link to the host, under verified copies from and to pinned memory."""

import pytest

from pytest_burnin import SET_UP_SECONDS, Burnin, Gate, Gpus
from pytest_burnin.checks.pcie import HOST_COPIES, HostCopies


@pytest.fixture(scope="module")
def copies(gpus: Gpus, burnin: Burnin) -> HostCopies:
    seconds, hang_after = burnin.durations.pcie_copies, burnin.durations.hang_after
    results = gpus.run(
        HOST_COPIES, seconds=seconds, timeout=seconds + SET_UP_SECONDS, hang_after=hang_after
    )
    return HostCopies(gpus, results)


@pytest.mark.gate("pcie.copy_errors")
def test_host_copies_arrive_whole(copies: HostCopies, gate: Gate) -> None:
    """Every copy to and from the host is compared, bit for bit, where it arrives."""
    gate.check(copies.wrong)


@pytest.mark.gate("pcie.width", "pcie.generation")
def test_link_under_traffic(copies: HostCopies, gate: Gate) -> None:
    """The link's lowest width and generation during the copies. An idle link slows on purpose."""
    links = copies.link(gate.key, gate.limit.min, gate.note)
    gate.check(links, what="on its PCIe link under traffic")


@pytest.mark.gate("pcie.host_to_gpu", "pcie.gpu_to_host")
def test_host_copy_speed(copies: HostCopies, gate: Gate) -> None:
    """Timed one GPU at a time, since GPUs can share a link to the processor."""
    speeds = copies.speed(gate.key, gate.limit.min, gate.note)
    gate.check(speeds, what=gate.key.replace("_", " ").replace("gpu", "GPU"))
