"""Each GPU's PCIe link under traffic, on stand-in servers."""

from hardware import address, uuid


def test_pcie_is_read_under_traffic_and_its_copies_are_verified_both_ways(machine, nvml):
    machine.fit_gpus(nvml, 4)
    machine.hardware.set({"width.0": 8, "generation.1": 3})
    machine.gpu_profile(count=4, lengths={"pcie_copies": "2s"})
    machine.plant("bad_copies", on=uuid(2), source="host")
    machine.plant("bad_copies", on=uuid(3), target="host")
    run = machine.run("suites/l10/test_pcie.py")
    assert run.causes() == {
        ("fail", "pcie.width", "GPU 0"),
        ("fail", "pcie.generation", "GPU 1"),
        ("fail", "pcie.copy_errors", "GPU 2"),
        ("fail", "pcie.copy_errors", "GPU 3"),
    }
    assert "8 lanes on its PCIe link under traffic, gate is at least 16" in run.text
    assert "from host to GPU arrived wrong; 1 word wrong" in run.text
    assert "from GPU to host arrived wrong" in run.text
    assert "failing bits 0x0000000000000010; first at offset 0x48" in run.text


def test_slow_host_copies_condemn_only_a_gpu_whose_copies_were_bound_to_its_node(machine, nvml):
    machine.fit_gpus(nvml, 3)
    machine.hardware.put(f"sys/bus/pci/devices/{address(1)}/numa_node", -1)
    machine.gpu_profile("h100-sxm", gates={"pcie.host_to_gpu": {"min": 0.03}})
    for gpu in range(2):
        machine.plant("bad_copies", on=uuid(gpu), source="host", delay=0.05)
    assert machine.run("suites/l10/test_pcie.py", "-k", "copy_speed").causes() == {
        ("fail", "pcie.host_to_gpu", "GPU 0"),
        ("error", "pcie.host_to_gpu", "GPU 1"),
    }
