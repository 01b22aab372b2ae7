"""NVIDIA's own diagnostic, where the profile asks for it."""

import pytest

from pytest_burnin import Burnin, Gate, Gpus, Server
from pytest_burnin.checks.dcgm import prepare_diagnostic

TIMEOUT_BY_LEVEL = {1: 600, 2: 1800, 3: 2 * 3600, 4: 6 * 3600}


@pytest.mark.gate("dcgm.diag")
def test_dcgm_diagnostic(server: Server, gpus: Gpus, burnin: Burnin, gate: Gate) -> None:
    """`dcgmi diag` passes. Its output is attached, since vendors want it for an RMA."""
    gate.require_limit()
    diagnostic, level = prepare_diagnostic(server, gpus), burnin.durations.dcgm_level
    command = ("dcgmi", "diag", "-r", str(level), "-i", ",".join(map(str, diagnostic.by_id)), "-j")
    ran = server.run(*command, timeout=TIMEOUT_BY_LEVEL[level], check=False)
    gate.check(diagnostic.failed_tests(ran, gate.note))
