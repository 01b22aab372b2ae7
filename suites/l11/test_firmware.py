"""The firmware of every host, GPU, NIC, BMC and switch. `test_fleet.py` compares the unpinned."""

import pytest

from pytest_burnin import Gate, Rack
from pytest_burnin.checks.firmware import RackFirmware, read_firmware


@pytest.fixture(scope="module")
def firmware(rack: Rack) -> RackFirmware:
    return read_firmware(rack)


@pytest.mark.gate("firmware.versions")
def test_versions_are_read_and_as_pinned(firmware: RackFirmware, gate: Gate) -> None:
    """Every part gives its version, and it is one that the profile pins, if it pins any."""
    gate.cast(firmware.versions)
    gate.check(firmware.unread_or_off_their_pins)


@pytest.mark.gate("firmware.bmc")
def test_every_bmc_lists_its_firmware(firmware: RackFirmware, gate: Gate) -> None:
    """Every BMC lists its firmware. A site with no access to its BMCs can waive this alone."""
    gate.check(firmware.unread_bmcs(gate.name))


@pytest.mark.gate("firmware.switches")
def test_every_switch_gives_its_firmware(firmware: RackFirmware, gate: Gate) -> None:
    """Every switch in the inventory gives its version, and so do any NVSwitches."""
    gate.check(firmware.unread_switches)
