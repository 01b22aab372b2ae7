"""NVIDIA's own diagnostic, where the profile asks for it."""

import pytest

from pytest_burnin import Gate, Gpus, NotApplicable
from pytest_burnin.checks.dcgm.diag import failed_dcgm_tests


@pytest.mark.gate("dcgm.diag")
def test_dcgm_diagnostic(gpus: Gpus, gate: Gate) -> None:
    """`dcgmi diag` passes. Its output is attached, since vendors want it for a return."""
    if gate.limit.max is None:
        raise NotApplicable("the profile sets no limit")
    gate.check(failed_dcgm_tests(gpus, gate.note))
