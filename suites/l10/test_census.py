"""Every GPU that should be there is there."""

import pytest

from pytest_burnin import Gate, Gpus


@pytest.mark.gate("census.missing_gpus")
def test_every_gpu_is_present(gpus: Gpus, gate: Gate) -> None:
    """The driver lists every GPU of the profile and of the PCI bus, and can open each one."""
    gate.check(gpus.missing())
