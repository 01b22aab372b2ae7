"""L10 over what real machines' drivers reported, under the profiles that are detected for them."""

import re

import pytest
from bench import Bench
from typer.testing import CliRunner

from pytest_burnin.cli.main import app

CENSUS, CLOSING = "suites/l10/test_census.py", "suites/l10/test_counters.py"
A_LOAD = "def rest(): pass\ndef test_load(gpus): gpus[-1].run(rest)"
DETECTED = {
    "a100": "a100-sxm-40",
    "b200": "hgx-b200",
    "gb200": "gb200-nvl72",
    "h100": "hgx-h100",
    "l40s": "l40s",
    "t4": "generic-gpu",
}


def changed(record, gpu, **values):
    head, *gpus = record.split("<gpu id=")
    for tag, value in values.items():
        gpus[gpu], found = re.subn(f"<{tag}>[^<]*<", f"<{tag}>{value}<", gpus[gpu])
        assert found, tag
    return "<gpu id=".join([head, *gpus])


@pytest.fixture
def record(captures):
    return lambda name: (captures / "nvidia-smi" / f"{name}.xml").read_text()


@pytest.fixture
def burn_in(bench, nvml):
    def run(record, *modules):
        bench.replay(nvml, record)
        bench.checks(A_LOAD)
        return bench.run(CENSUS, "test_site.py", *modules, CLOSING)

    return run


def test_every_recorded_machine_passes_the_census_and_the_closing_counters(
    captures, nvml, tmp_path_factory
):
    files = sorted(captures.glob("nvidia-smi/*.xml"))
    assert files
    for file in files:
        machine = Bench(tmp_path_factory.mktemp(file.stem))
        machine.replay(nvml, file.read_text())
        machine.checks(A_LOAD)
        run = machine.run(CENSUS, "test_site.py", CLOSING)
        assert run.profile.name == DETECTED.get(file.stem, run.profile.name)
        assert (file.stem, run.causes()) == (file.stem, set())
        assert "skipped" not in run.outcomes.values()
        waived = {gap["what"] for gap in run.target["not_checked"] if gap["kind"] == "waived"}
        assert waived <= ({"ecc.sram"} if "Turing" in file.read_text() else set())


@pytest.mark.parametrize(
    ("name", "gpu", "values", "signature"),
    [
        ("h100", 5, {"remapped_row_failure": "Yes"}, "remap.failed"),
        ("t4", 0, {"pending_retirement": "Yes"}, "remap.pending"),
        ("b200", 2, {"sram_threshold_exceeded": "Yes"}, "ecc.sram_threshold"),
    ],
)
def test_one_faulty_value_fails_its_gpu(burn_in, record, name, gpu, values, signature):
    run = burn_in(changed(record(name), gpu, **values))
    assert run.causes() == {("fail", signature, f"GPU {gpu}")}


def test_a_gb200s_software_thermal_slowdown_counts_only_near_its_limit(burn_in, record):
    slowed = {"clocks_event_reason_gpu_idle": "Not Active"}
    slowed["clocks_event_reason_sw_thermal_slowdown"] = "Active"
    cold = changed(record("gb200"), 1, **slowed, memory_temp="82 C")
    run = burn_in(changed(cold, 2, **slowed, gpu_temp="86 C", gpu_temp_tlimit="1 C"))
    assert run.causes() == {("fail", "slowdown.thermal", "GPU 2")}


def test_a_narrow_link_among_wide_ones_fails_its_gpu(machine, nvml, record):
    machine.replay(nvml, changed(record("h100"), 3, current_link_width="8x"))
    run = machine.run("suites/l10/test_pcie.py", "-k", "under_traffic")
    assert run.causes() == {("fail", "pcie.width", "GPU 3")}


@pytest.mark.parametrize("name", ["l40s", "t4"])
def test_a_cloud_machines_x8_card_is_not_condemned(machine, nvml, record, name):
    machine.replay(nvml, record(name))
    run = machine.run("suites/l10/test_pcie.py", "-k", "under_traffic")
    assert run.causes() == {("error", "pcie.width", "")}


def test_inspect_weighs_software_thermal_slowdown_too(tmp_path, record):
    cold = changed(record("gb200"), 1, clocks_event_reason_sw_thermal_slowdown="Active")
    for text, code in ((cold, 0), (changed(cold, 1, gpu_temp_tlimit="-1 C"), 1)):
        (tmp_path / "smi.xml").write_text(text)
        assert CliRunner().invoke(app, ["inspect", str(tmp_path / "smi.xml")]).exit_code == code
