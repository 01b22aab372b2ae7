"""Accelerators that cannot be tested, and boards that lack GPUs, with no profile named."""

import pytest
from hardware import Hardware, xid

from pytest_burnin.agent.discovery import discover
from pytest_burnin.probes import host
from pytest_burnin.spec.detection import completed_device, detect_profile
from pytest_burnin.spec.draft import Draft

CENSUS = "suites/l10/test_census.py"
UNTESTED = "census.untested_accelerators"
H100, B200, GB200, H20 = "NVIDIA H100 80GB HBM3", "NVIDIA B200", "NVIDIA GB200", "NVIDIA H20"
BMC, MI300X, NVSWITCH = "1a03:2000 0300", "1002:74a1 1200", "10de:22a3 0680"


def fit(hardware, *devices):
    """Each is its ids and its class, as `lspci -nn` gives them."""
    for bus, device in enumerate(devices, 0x20):
        vendor, rest = device.split(":")
        model, kind = rest.split()
        hardware.pci_device(f"0000:{bus:x}:00.0", f"0x{vendor}", f"0x{kind}00", device=f"0x{model}")


@pytest.fixture
def hardware(tmp_path, monkeypatch):
    hardware = Hardware(tmp_path)
    monkeypatch.setattr(host, "ROOT", hardware.root)
    return hardware


def found_there():
    return discover(None, 1, with_driver=False, timeout=1)


@pytest.mark.parametrize(
    ("devices", "files", "profile"),
    [
        ([BMC, "102b:0538 0300", "15b3:1021 0207"], {}, "cpu"),
        (["8086:7d55 0300", "8086:7d1d 1200"], {"dev/accel/accel0": ""}, "cpu"),
        (["1002:150e 0380", "1002:7480 0300", "1022:17f0 1180"], {"dev/kfd": ""}, "cpu"),
        (["1d0f:1111 0300", "1d0f:ec20 0200", "19e5:a250 1200"], {}, "cpu"),
        ([BMC, "1dd8:1002 0200", "1dd8:100c 1200"], {}, "cpu"),
        ([BMC, *[MI300X] * 8], {"dev/kfd": ""}, "generic-gpu"),
        (["1002:740f 0380"], {}, "generic-gpu"),
        (["1002:744c 0300"] * 4, {}, "generic-gpu"),
        (["1da3:1020 1200"], {}, "generic-gpu"),
        (["8086:0bd5 0380"], {}, "generic-gpu"),
        (["8086:0b69 0380"], {}, "generic-gpu"),
        (["1d0f:7164 0880"], {}, "generic-gpu"),
        (["1d0f:7565 0880"], {}, "generic-gpu"),
        ([BMC], {"dev/kfd": ""}, "generic-gpu"),
        ([NVSWITCH] * 4, {}, "generic-gpu"),
        ([BMC], {"dev/kmsg": f"4,1,1,-;{xid(0, 79)}\n"}, "generic-gpu"),
        ([BMC], {"proc/driver/nvidia/gpus/0000:9a:00.0/information": ""}, "generic-gpu"),
        (
            ["15b3:1021 0207"],
            {"sys/bus/pci/devices/0000:20:00.0/vpd": "SMDL=SW_MNG"},
            "generic-gpu",
        ),
    ],
)
def test_only_a_machine_with_no_sign_of_accelerators_is_a_cpu(hardware, devices, files, profile):
    fit(hardware, *devices)
    for path, text in files.items():
        hardware.put(path, text)
    assert detect_profile(found_there()).name == profile


@pytest.mark.parametrize(
    ("devices", "named"), [([NVSWITCH] * 4, "4 NVSwitches"), ([MI300X] * 8, "8 of 1002:74a1")]
)
def test_pytest_the_doctor_and_init_name_what_cannot_be_tested(machine, devices, named):
    fit(machine.hardware, *devices)
    run = machine.run(CENSUS)
    assert (run.verdict, run.signatures("errors")) == ("error", {UNTESTED})
    doctor, init = machine.burnin("doctor"), machine.burnin("init")
    assert "Ready: 0 of 1" in doctor.text
    assert init.code and not (machine.path / "site.yaml").exists()
    on_request = machine.run(CENSUS, "--burnin-profile=cpu")
    assert on_request.code == 0
    assert [named in each.text for each in (run, doctor, init, on_request)] == [True] * 4


def test_one_such_server_among_cpu_servers_is_an_error_alone(servers):
    (servers.machine.path / "site.yaml").unlink()
    fit(servers.hardware["n1"], MI300X)
    run = servers.run(CENSUS)
    assert "profile cpu (detected)" in run.text
    assert run.findings() == {("error", UNTESTED, "n1")}


def test_such_a_card_beside_gpus_is_an_error(machine, nvml):
    machine.fit_gpus(nvml, 8)
    fit(machine.hardware, MI300X)
    assert machine.run(CENSUS).causes() == {("error", UNTESTED, "")}


def board(name, modules, fabric=False, passed_through=False, links=18, c2c=False):
    alike = {"name": name, "fabric": fabric, "passed_through": passed_through, "nvlinks": links}
    gpus = [{**alike, "c2c": c2c, "module": module} for module in modules]
    return {**found_there(), "gpus": gpus, "on_bus": [f"0000:9{n}:00.0" for n in range(len(gpus))]}


@pytest.mark.parametrize(
    ("name", "modules", "details", "profile", "count"),
    [
        (H100, [1, 2, 3, 4], {}, "h100-sxm", 4),
        (H100, [5, 6, 7, 8], {}, "hgx-h100", 8),
        (B200, [1, 2, 3, 4], {"fabric": True}, "hgx-b200", 8),
        (B200, [3], {"fabric": True}, "hgx-b200", 8),
        (GB200, [1, 2], {"fabric": True}, "gb200-nvl72", 4),
        (H100, [7], {"fabric": True, "passed_through": True}, "h100-sxm", 1),
        (H20, [1, 2, 3, 4, 5, 6, 8], {}, "generic-gpu", 8),
        (H20, [2, 7], {}, "generic-gpu", 8),
        (H20, [1, 2, 3, 4], {}, "generic-gpu", 4),
        (H100, [1, 2, 3], {}, "h100-sxm", 4),
        ("NVIDIA B300 SXM6 AC", [1, 2, 3, 4], {"fabric": True}, "generic-gpu", 8),
        ("NVIDIA GB300", [1, 2, 3, 4], {"fabric": True, "c2c": True}, "generic-gpu", 4),
        ("NVIDIA GB300", [1, 2, 4], {"fabric": True, "c2c": True}, "generic-gpu", 4),
        ("NVIDIA GH200 144G HBM3e", [1, 2], {"c2c": True}, "generic-gpu", 2),
        ("NVIDIA H100 NVL", [7], {"links": 0}, "generic-gpu", 1),
        ("NVIDIA H100 NVL", [None] * 3, {"links": 12}, "generic-gpu", 3),
    ],
)
def test_the_gpus_that_are_left_show_their_board(hardware, name, modules, details, profile, count):
    found = board(name, modules, **details)
    draft = detect_profile(found)
    assert (draft.name, completed_device(draft.device, found).count) == (profile, count)


def test_a_parts_profile_counts_a_whole_board_too(hardware, tmp_path):
    device = Draft("h100-sxm", tmp_path).device
    assert completed_device(device, board(H100, range(1, 8))).count == 8
    assert completed_device(device, board(H100, [7, 8], passed_through=True)).count == 2
    assert completed_device(device, {**board(H100, [7]), "on_bus": []}).count == 1  # a sandbox


def test_half_a_board_fails_unless_the_driver_or_the_processor_shows_a_virtual_machine(
    servers, nvml
):
    (servers.machine.path / "site.yaml").unlink()
    for name in servers.names:
        servers.fit_gpus(name, nvml, 4)
    servers.hardware["n1"].set(passthrough=1)
    servers.hardware["n2"].put("proc/cpuinfo", "flags\t\t: fpu vme hypervisor lahf_lm\n")
    assert servers.run(CENSUS).findings() == {
        ("error", "setting.passthrough", "n1"),
        ("error", "setting.passthrough", "n2"),
        ("fail", "census.missing_gpus", "n3"),
    }


@pytest.mark.parametrize("settings", [{}, {"nameless": 1, "id": 0x2329}], ids=["H100", "another"])
def test_nvlinks_that_cannot_be_read_beside_nvswitches_are_an_error(machine, nvml, settings):
    unreadable = dict.fromkeys(("error_field91", "error_field165", "error_NvLinkState"), 3)
    machine.fit_gpus(nvml, 8, **unreadable, **settings)
    fit(machine.hardware, *[NVSWITCH] * 4)
    assert ("error", "census.nvlinks_down.unmeasured", "") in machine.run(CENSUS).causes()
    assert "census.nvlinks_down" in machine.burnin("doctor").text
