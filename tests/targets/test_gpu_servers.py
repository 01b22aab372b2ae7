"""Servers with GPUs, through the real pynvml and a stand-in driver library."""

import json
import os

import pytest
from hardware import BOARD_OF_FOUR
from servers import Servers

CENSUS = "suites/l10/test_census.py"
SECOND = "GPU 1 (module 7, serial 0165001, 0000:9b:00.0)"
UNUSABLE = {
    "busy": ("busy", "error", f"{SECOND}: it is in use by process"),
    "split": ("mig", "error", f"{SECOND}: MIG is on"),
    "hung": ("hang_PcieReplayCounter", "error", f"{SECOND}: the NVIDIA driver did"),
    "capped": ("power_limit", "error", f"{SECOND}: its power limit"),
    "lost": (
        "lost",
        "fail",
        "GPU 1 (0000:9b:00.0): the driver says that it has fallen off the bus",
    ),
}
IDLE = """
    def where():
        return [os.environ["CUDA_VISIBLE_DEVICES"], sorted(os.sched_getaffinity(0))]

    @pytest.mark.gate("site.cpus", min=1, unit="CPUs")
    def test_load(gpus, gate, evidence):
        places = gpus.run(where)
        evidence.json("places", list(places.without_faults().values()))
        gate.check(places.map(lambda place: len(place[1])))
"""


def test_each_workload_is_pinned_by_uuid_and_to_its_gpus_cpus(machine, nvml):
    machine.fit_gpus(nvml, 2, replays=7, error_TotalEccErrors=3)
    machine.env["CUDA_VISIBLE_DEVICES"] = "1"
    machine.checks(IDLE)
    run = machine.run("test_site.py")
    cpus = sorted(os.sched_getaffinity(0))
    attached = run.attachments("test_load[cpus]")
    assert json.loads(attached["places.json"]) == [
        [f"GPU-5ca1ab1e-{index}", [cpus[index % len(cpus)]]] for index in range(2)
    ]
    assert "GPU 1,pcie_replays,7,7" in attached["where-counters.csv"]
    assert "GPU 1,ecc_uncorrected,not readable" in attached["where-counters.csv"]
    assert "CUDA_VISIBLE_DEVICES is ignored" in run.text


@pytest.fixture(scope="module")
def unusable(shared_machine, nvml):
    """A run of servers that each have one such setting on their second GPU."""
    servers = Servers(shared_machine, list(UNUSABLE))
    for name, (setting, *_) in UNUSABLE.items():
        servers.fit_gpus(name, nvml, 2)
        servers.hardware[name].set({f"{setting}.1": 1})
        servers.export(name, LAB_PROBE_SECONDS=5 if name == "hung" else 60)
    shared_machine.env["LAB_PROBE_SECONDS"] = "5"  # the head looks at each server too
    shared_machine.gpu_profile("h100-sxm", count=2)
    shared_machine.checks(IDLE)
    yield servers.run("test_site.py")
    servers.clean_up()


@pytest.mark.parametrize("name", UNUSABLE)
def test_one_unusable_gpu_does_not_stop_the_other(unusable, name):
    _, verdict, words = UNUSABLE[name]
    target = unusable.summary["targets"][name]
    assert target["verdict"] == verdict
    causes = (*target["failures"], *target["errors"])
    assert any(f"{name} {words}" in cause["message"] for cause in causes)
    rows = unusable.measurements("site.cpus")
    assert [row["held"] for row in rows if row["part"].startswith(name)] == ["True"]


def test_a_gpu_that_falls_off_the_bus_in_a_fixture_fails_whatever_it_raised(machine, nvml):
    machine.fit_gpus(nvml, 1, **BOARD_OF_FOUR)
    machine.checks("""
        def fall_off():
            with open(os.environ["LAB_NVML"] + "/lost", "w") as file:
                file.write("1")
            raise RuntimeError("something vague")

        @pytest.fixture
        def warmed_up(gpu): gpu.run(fall_off)

        def test_anything(warmed_up): pass
    """)
    run = machine.run("test_site.py")
    assert (run.verdict, run.signatures()) == ("fail", {"gpu.lost"})
    assert "serial 0165000" in run.target["failures"][0]["parts"][0]


def test_a_broken_driver_is_an_error_and_never_a_passing_cpu_server(machine, nvml):
    machine.fit_gpus(nvml, 2, init_error=9)
    run = machine.run("suites/l10")
    assert (run.code, run.verdict, run.summary["device_kind"]) == (1, "error", "gpu")
    assert "pass" not in run.outcomes.values()
    assert "Driver Not Loaded" in run.text


def test_torch_without_cuda_is_an_error(machine, nvml):
    machine.fit_gpus(nvml, 1)
    machine.env["LAB_FAULTS"] = json.dumps([{"fault": "without_cuda", "on": None}])
    run = machine.run("suites/l10/test_memory.py")
    assert (run.verdict, run.signatures("errors")) == ("error", {"setup.no_cuda"})


@pytest.mark.parametrize(
    ("profile", "fitted", "verdict", "words"),
    [
        ({"count": 8}, {"count": 7}, "fail", "the profile expects 8 GPUs, and 7 are there"),
        ({"count": 8}, {"count": 7, "on_bus": 8}, "error", "does not list the GPU at 0000:a1:00.0"),
        ({}, {"count": 7, "on_bus": 8}, "error", "does not list the GPU at 0000:a1:00.0"),
        ({"count": 2}, {"count": 4}, "error", "the profile is for 2 GPUs"),
        ({}, {"count": 2, "model": 1}, "error", "not NVIDIA A100-SXM4-80GB"),
    ],
)
def test_a_server_that_is_not_what_the_profile_says(machine, nvml, profile, fitted, verdict, words):
    machine.fit_gpus(nvml, **fitted)
    machine.profile("h100-sxm", **profile)
    run = machine.run(CENSUS)
    assert run.verdict == verdict
    assert words in run.text


def test_the_cpu_profile_cannot_pass_a_server_that_has_gpus(machine, nvml):
    machine.fit_gpus(nvml, 2)
    machine.profile()
    run = machine.run("suites/l10")
    assert run.verdict == "incomplete"
    assert "this server's 2 GPUs" in run.text
