"""The server has the parts and the settings that the profile expects. No load is needed."""

import pytest

from pytest_burnin import Gate, Gpus
from pytest_burnin.checks.census import Census, take_census


@pytest.fixture(scope="module")
def census(gpus: Gpus) -> Census:
    return take_census(gpus)


@pytest.mark.gate("census.missing_gpus")
def test_every_gpu_is_present(census: Census, gate: Gate) -> None:
    """The driver lists every GPU of the profile and of the PCI bus, and can open each one."""
    gate.check(census.missing)


@pytest.mark.gate("census.untested_accelerators")
def test_no_accelerator_goes_untested(census: Census, gate: Gate) -> None:
    """The server has no accelerator that these checks cannot reach, such as another maker's."""
    gate.check(census.untested_accelerators)


@pytest.mark.gate("census.gpu_memory")
def test_gpu_memory_size(census: Census, gate: Gate) -> None:
    """Each GPU has all the memory of its model."""
    gate.check(census.gpu_memory, what="of memory")


@pytest.mark.gate("census.lifetime_ecc")
def test_past_ecc_errors(census: Census, gate: Gate) -> None:
    """Uncorrected ECC errors over the GPU's whole life."""
    gate.check(census.lifetime_ecc)


@pytest.mark.gate("census.remapped_rows")
def test_past_row_remaps(census: Census, gate: Gate) -> None:
    """Memory rows that have been replaced by spares over the GPU's whole life."""
    gate.check(census.remapped_rows)


@pytest.mark.gate("census.lasting_faults")
def test_no_lasting_fault(census: Census, gate: Gate) -> None:
    """No remap or repair is pending or has failed, and the driver asks for no reset."""
    gate.check(census.lasting_faults)


@pytest.mark.gate("census.nvlinks_down")
def test_every_nvlink_is_up(census: Census, gate: Gate) -> None:
    """Each GPU has as many NVLinks up as the profile expects."""
    gate.check(census.nvlinks_down)


@pytest.mark.gate("census.nvlink_speed")
def test_nvlinks_are_at_speed(census: Census, gate: Gate) -> None:
    """The speed to which each GPU's slowest NVLink has trained."""
    gate.check(census.nvlink_speed, what="on its slowest NVLink")


@pytest.mark.gate("census.cpu_cores", "census.host_memory", "census.nics", "census.drives")
def test_host_parts(census: Census, gate: Gate) -> None:
    """The host has the cores, memory, network functions and drives that were ordered."""
    gate.cast(census.host_stock(gate.key))
    gate.check(census.host(gate.key), what="found")


@pytest.mark.gate("setting.ecc")
def test_ecc_is_on(census: Census, gate: Gate) -> None:
    """Without ECC, the memory's errors are not counted."""
    gate.check(census.ecc_off)


@pytest.mark.gate("setting.mig")
def test_mig_is_off(census: Census, gate: Gate) -> None:
    """With MIG, a process sees only a slice of the GPU."""
    gate.check(census.mig_on)


@pytest.mark.gate("setting.power_limit")
def test_power_limit_is_unchanged(census: Census, gate: Gate) -> None:
    """A GPU that is capped runs slow, and strains neither cooling nor PSUs."""
    gate.check(census.power_limit_changed)


@pytest.mark.gate("setting.fabric_manager")
def test_fabric_manager_is_up(census: Census, gate: Gate) -> None:
    """The NVLink switches are set up, and every GPU has joined them."""
    gate.check(census.not_in_the_fabric)


@pytest.mark.gate("setting.idle")
def test_gpus_are_idle(census: Census, gate: Gate) -> None:
    """Nobody else is using a GPU."""
    gate.check(census.other_processes)


@pytest.mark.gate("setting.firmware")
def test_firmware_is_as_pinned(census: Census, gate: Gate) -> None:
    """The driver, VBIOS, InfoROM, BIOS and kernel are versions that the profile pins."""
    gate.check(census.firmware_off_its_pin)
