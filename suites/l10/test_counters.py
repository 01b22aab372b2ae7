"""What the whole run did to the error counters and the kernel log. Always judged last."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.counters import ErrorCounters, read_counters


@pytest.fixture(scope="module")
def run(gpus: Gpus) -> ErrorCounters:
    return read_counters(gpus)


@pytest.mark.gate("xid.events")
def test_no_xid(run: ErrorCounters, gate: Gate) -> None:
    """The driver reported no Xid during the run, in the kernel log or through NVML's events."""
    gate.note(*run.kernel.notes_on_the_log())
    run.check(gate)


@pytest.mark.gate("sxid.events")
def test_no_sxid(run: ErrorCounters, gate: Gate) -> None:
    """No NVSwitch reported an error during the run."""
    run.check(gate)


@pytest.mark.gate("slowdown.thermal", "slowdown.brake")
def test_never_slowed(run: ErrorCounters, gate: Gate) -> None:
    """Seconds for which heat or the PSUs throttled a clock, under any load or none."""
    run.check(gate)


@pytest.mark.gate("ecc.uncorrected", "ecc.corrected")
def test_no_ecc_error(run: ErrorCounters, gate: Gate) -> None:
    """ECC errors in each GPU during the run."""
    run.check(gate)


@pytest.mark.gate("ecc.remap")
def test_no_remap_is_pending_or_failed(run: ErrorCounters, gate: Gate) -> None:
    """No row remap is pending or has failed, whether it arose during the run or before."""
    run.check(gate)


@pytest.mark.gate("ecc.sram")
def test_sram_flag_is_clear(run: ErrorCounters, gate: Gate) -> None:
    """The flag that a GPU sets when its SRAM errors call for an RMA."""
    run.check(gate)


@pytest.mark.gate("nvlink.faults")
def test_nvlinks_held(run: ErrorCounters, gate: Gate) -> None:
    """No NVLink went down, retrained, or had an uncorrected error."""
    run.check(gate)


@pytest.mark.gate("nvlink.replays")
def test_no_nvlink_replay(run: ErrorCounters, gate: Gate) -> None:
    """Packets sent again on each GPU's worst link or, from Blackwell on, its effective errors."""
    run.check(gate)


@pytest.mark.gate("nvlink.corrected")
def test_nvlink_corrected_errors(run: ErrorCounters, gate: Gate) -> None:
    """The peak rate of corrected errors on each GPU's worst NVLink."""
    run.check(gate)


@pytest.mark.gate("nvlink.bit_error_rate")
def test_nvlink_bit_error_rate(run: ErrorCounters, gate: Gate) -> None:
    """What forward error correction leaves over on each GPU's worst link, from Blackwell on."""
    run.check(gate)


@pytest.mark.gate("pcie.replays")
def test_pcie_replays(run: ErrorCounters, gate: Gate) -> None:
    """The peak rate of replays on each GPU's PCIe link."""
    run.check(gate)


@pytest.mark.gate("pcie.corrected")
def test_pcie_corrected_errors(run: ErrorCounters, gate: Gate) -> None:
    """The rate of corrected errors that AER counted for each PCI device."""
    run.check(gate)


@pytest.mark.gate("pcie.uncorrected")
def test_no_uncorrected_pcie_error(run: ErrorCounters, gate: Gate) -> None:
    """No PCI device had an uncorrected error, by AER's counters and the kernel log."""
    run.check(gate)


@pytest.mark.gate("host.machine_checks")
def test_no_machine_check(run: ErrorCounters, gate: Gate) -> None:
    """The host's processors and memory had no uncorrected error."""
    run.check(gate)


@pytest.mark.gate("host.memory_corrected")
def test_host_corrected_errors(run: ErrorCounters, gate: Gate) -> None:
    """The rate of corrected errors that EDAC counted for each DIMM."""
    run.check(gate)


@pytest.mark.gate("host.device_faults")
def test_nics_and_drives_held(run: ErrorCounters, gate: Gate) -> None:
    """No NIC or drive vanished, stopped answering or lost data, and nothing else overheated."""
    run.check(gate)
