"""What the whole run did to the error counters and the kernel log. Always judged last."""

from typing import Any

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.counters.error_counters import Closing


@pytest.fixture(scope="module")
def run(gpus: Gpus) -> Closing:
    return Closing(gpus)


def check_since_the_start(run: Closing, gate: Gate, values: Any, what: str | None = None) -> None:
    gate.check(values, what=what)
    if not run.followed_a_load:
        pytest.skip("no load ran before it, so a count of zero proves nothing")


@pytest.mark.gate("xid.events")
def test_no_xid(run: Closing, gate: Gate) -> None:
    """The driver reported no Xid during the run, in the kernel log or through NVML's events."""
    gate.note(*run.kernel.notes_on_the_log())
    check_since_the_start(run, gate, run.kernel.xids)


@pytest.mark.gate("sxid.events")
def test_no_sxid(run: Closing, gate: Gate) -> None:
    """No NVSwitch reported an error during the run."""
    check_since_the_start(run, gate, run.kernel.sxids)


@pytest.mark.gate("slowdown.thermal", "slowdown.brake")
def test_never_slowed(run: Closing, gate: Gate) -> None:
    """Seconds for which heat or the power supplies held a clock down, under any load or none."""
    check_since_the_start(run, gate, run.slowdown(gate.key))


@pytest.mark.gate("ecc.uncorrected", "ecc.corrected")
def test_no_ecc_error(run: Closing, gate: Gate) -> None:
    """ECC errors in each GPU during the run."""
    check_since_the_start(run, gate, run.ecc(gate.key))


@pytest.mark.gate("ecc.remap")
def test_no_remap_is_pending_or_failed(run: Closing, gate: Gate) -> None:
    """Lasting state, which counts whenever it arose."""
    gate.check(run.remap_flags)


@pytest.mark.gate("ecc.sram")
def test_sram_flag_is_clear(run: Closing, gate: Gate) -> None:
    """The flag that a GPU sets when its SRAM errors call for a return."""
    gate.check(run.sram_flag)


@pytest.mark.gate("nvlink.faults")
def test_nvlinks_held(run: Closing, gate: Gate) -> None:
    """No NVLink went down, retrained, or had an uncorrected error."""
    check_since_the_start(run, gate, run.nvlink_faults)


@pytest.mark.gate("nvlink.replays")
def test_no_nvlink_replay(run: Closing, gate: Gate) -> None:
    """Packets sent again on each GPU's worst link or, from Blackwell on, its effective errors."""
    check_since_the_start(run, gate, run.nvlink_replays)


@pytest.mark.gate("nvlink.corrected")
def test_nvlink_corrected_errors(run: Closing, gate: Gate) -> None:
    """The rate on each GPU's worst link, at its worst."""
    check_since_the_start(run, gate, run.nvlink_corrected)


@pytest.mark.gate("nvlink.bit_error_rate")
def test_nvlink_bit_error_rate(run: Closing, gate: Gate) -> None:
    """What forward error correction leaves over on each GPU's worst link, from Blackwell on."""
    gate.check(run.nvlink_bit_error_rate, what="on its worst NVLink")


@pytest.mark.gate("pcie.replays")
def test_pcie_replays(run: Closing, gate: Gate) -> None:
    """Packets that each GPU's PCIe link had to send again, at its worst."""
    check_since_the_start(run, gate, run.pcie_replays, what="on its PCIe link")


@pytest.mark.gate("pcie.corrected")
def test_pcie_corrected_errors(run: Closing, gate: Gate) -> None:
    """The rate that AER counted for each PCI device."""
    check_since_the_start(run, gate, run.kernel.pcie_corrected)


@pytest.mark.gate("pcie.uncorrected")
def test_no_uncorrected_pcie_error(run: Closing, gate: Gate) -> None:
    """On any PCI device, by AER's counters and the kernel log."""
    check_since_the_start(run, gate, run.kernel.pcie_uncorrected)


@pytest.mark.gate("host.machine_checks")
def test_no_machine_check(run: Closing, gate: Gate) -> None:
    """The host's processors and memory had no uncorrected error."""
    check_since_the_start(run, gate, run.kernel.machine_checks)


@pytest.mark.gate("host.memory_corrected")
def test_host_corrected_errors(run: Closing, gate: Gate) -> None:
    """The rate that EDAC counted for each DIMM."""
    check_since_the_start(run, gate, run.kernel.memory_corrected)


@pytest.mark.gate("host.device_faults")
def test_nics_and_drives_held(run: Closing, gate: Gate) -> None:
    """No NIC or drive vanished, stopped answering or lost data, and nothing else overheated."""
    check_since_the_start(run, gate, run.kernel.device_faults)
