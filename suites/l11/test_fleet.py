"""Each rack beside all the others. This runs on the head, once every load is over."""

import pytest

from pytest_burnin import Evidence, Fleet, Gate
from pytest_burnin.checks.firmware import check_firmware


@pytest.mark.gate("fleet.firmware.versions")
def test_firmware_is_alike(fleet: Fleet, gate: Gate, evidence: Evidence) -> None:
    """Each version that is not pinned is that of most like parts, in all the racks."""
    check_firmware(fleet, gate, evidence)
