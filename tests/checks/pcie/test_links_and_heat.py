"""PCIe, traffic among GPUs, host memory, heat, power and DCGM, on stand-in servers."""

import signal

import pytest
from hardware import address, uuid
from machine import HOST, wait_until

NVLINK = "suites/l10/test_nvlink.py"
OTHER = 3
ALL_REDUCE = (NVLINK, "-k", "all_reduce")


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


def test_a_bad_row_of_the_pair_matrix_blames_one_gpu_and_a_bad_cell_neither_end(machine, nvml):
    machine.fit_gpus(nvml, 4)
    floor = {"pairs.bandwidth": {"min": 0.015, "below_peers": None}}
    machine.gpu_profile(count=4, gates=floor)
    machine.plant("bad_copies", source=2, delay=0.1)
    machine.plant("bad_copies", source=0, target=3)
    run = machine.run(NVLINK, "-k", "pair")
    assert run.causes() == {
        ("fail", "pairs.bandwidth", "GPU 2"),
        ("fail", "pairs.errors", "path from GPU 0"),
    }
    assert "3 of the 6 pairs that it is in missed the gate; GPU 2 to GPU 0: 0.0" in run.text
    assert "which end is at fault is not isolated; GPU 0 to GPU 3: 11 of 11 transfers" in run.text
    assert "(11 wrong)" in run.attachments("test_pair_copy_speed[bandwidth]")["pair-matrix.csv"]


@pytest.mark.parametrize("leave", ["zeros", "what was there"])
def test_peer_copies_that_never_arrive_are_a_setting(machine, nvml, leave):
    machine.fit_gpus(nvml, 3, model=OTHER)
    machine.gpu_profile("generic-gpu")
    machine.plant("dropped_peer_copies", leave=leave)
    run = machine.run(NVLINK)
    assert run.causes() == {("error", "setting.peer_access", "")}
    assert "never arrive on 6 of 6 paths" in run.text
    assert "module" not in str(run.target["devices"])
    assert run.outcomes["test_all_reduce_is_exact[errors]"] == "skipped"


def test_peer_copies_that_never_arrive_over_nvlink_are_a_fault(machine, nvml):
    machine.fit_gpus(nvml, 2, registers=0)
    machine.gpu_profile("h100-sxm")
    machine.plant("dropped_peer_copies")
    assert {cause[:2] for cause in machine.run(NVLINK, "-k", "pair").causes()} == {
        ("fail", "pairs.errors")
    }


def test_every_pair_of_ten_gpus_is_copied_within_cudas_eight_peers(machine, nvml):
    machine.fit_gpus(nvml, 10, model=OTHER)
    machine.gpu_profile("generic-gpu")
    machine.plant("eight_peers")
    run = machine.run(NVLINK, "-k", "pair_copies")
    assert run.outcomes == {"test_pair_copies_arrive_whole[errors]": "pass"}
    matrix = run.attachments("test_pair_copies_arrive_whole[errors]")["pair-matrix.csv"]
    assert sum(bool(cell) for row in matrix.splitlines()[1:] for cell in row.split(",")[1:]) == 90


@pytest.mark.parametrize(
    ("when", "verdict", "failures", "words"),
    [
        ("before", "fail", {("all_reduce.errors", "")}, "3 of 3 ranks got a wrong sum"),
        ("after", "fail", {("all_reduce.errors", "CPU 1")}, "it alone got a wrong sum"),
        ("crash", "error", set(), "Segmentation fault"),
        ("hang", "error", set(), "which GPU caused it is not isolated"),
    ],
)
def test_an_all_reduce_blames_a_rank_only_if_it_can_tell(machine, when, verdict, failures, words):
    machine.profile(count=3, lengths={"hang_after": "8s"})
    machine.plant("bad_all_reduce", on="CPU-1", when=when)
    run = machine.run(*ALL_REDUCE)
    assert (run.verdict, {c[1:] for c in run.causes() if c[0] == "fail"}) == (verdict, failures)
    assert words in run.text
    assert not machine.processes()


def test_bad_host_memory_blames_its_numa_node_and_no_gpu(machine, nvml):
    machine.fit_gpus(nvml, 1)
    for node in range(2):
        machine.hardware.put(f"sys/devices/system/node/node{node}/cpulist", "0-4095")
    machine.hardware.put("proc/self/cgroup", "0::/job/step")
    machine.hardware.put("sys/fs/cgroup/job/memory.max", 2**26)
    machine.hardware.put("proc/meminfo", f"MemTotal: {100 * 1024} kB")  # so that is no sliver
    machine.gpu_profile("h100-sxm", lengths={"host_memory_size": "50%"})
    machine.plant("aliased_page", on="HOST-0")
    run = machine.run("suites/l10/test_host_memory.py")
    (failure,) = run.target["failures"]
    assert (failure["signature"], failure["parts"]) == (
        "host.memory_errors",
        [f"{HOST} host memory (NUMA node 0)"],
    )
    covered = float(run.measurements("host.memory_errors.bytes_covered")[0]["value"])
    assert 2**25 <= covered <= 2**26

    machine.gpu_profile("h100-sxm", lengths={"host_memory_size": "96MiB"})  # more than the job's
    run = machine.run("suites/l10/test_host_memory.py")
    assert run.signatures("errors") == {"memory.not_allocated"}


def test_heat_and_power_under_the_compute_load(machine, nvml):
    machine.fit_gpus(nvml, 6)
    machine.hardware.set(
        {
            "temperature.0": 80,  # a front module, hardly hotter than the rear ones
            "temperature.1": 88,
            "reasons.1": 0x24,
            "reasons.2": 0x88,
            "reasons.3": 0x8,
            "power.4": 300,
            "field82.5": 97,
        }
    )
    machine.gpu_profile(
        count=6,
        device={"positions": {"front": [8, 6, 4], "rear": [7, 5, 3]}},
        gates={"power.hardware_slowdown": {"max": 0.5}},
        lengths={"compute_per_type": "2s"},
    )
    run = machine.run(
        "suites/l10/test_compute.py", "-k", "temperature or hotter or slowdown or power"
    )
    assert run.causes() == {
        ("error", "thermal.above_peers", "GPU 0"),
        ("fail", "thermal.core", "GPU 1"),
        ("fail", "thermal.slowdown", "GPU 1"),
        ("fail", "slowdown.thermal", "GPU 1"),  # the watch's own, whose gate was left out
        ("fail", "slowdown.brake", "GPU 2"),
        ("fail", "power.brake", "GPU 2"),
        ("fail", "power.hardware_slowdown", "GPU 3"),
        ("error", "power.reached", "GPU 4"),
        ("error", "thermal.memory", "GPU 5"),
    }
    assert "it reached 80 C, 18 C above the other front modules" in run.text
    assert "W of its 700 W limit, which proves little" in run.text


@pytest.mark.parametrize(
    ("driver", "brakes"), [(590, {("fail", "steps.brake", "GPU 0")}), (580, set())]
)
def test_power_steps_are_verified_and_catch_a_brake_between_samples(machine, nvml, driver, brakes):
    """Before driver 590, that field is something else."""
    machine.fit_gpus(nvml, 2, driver=driver)
    machine.hardware.set({"power.0": 200})
    machine.gpu_profile("h100-sxm", lengths={"power_step": "2s"})
    machine.plant("under_load", on=uuid(0), files=machine.hardware.files({"field271.0": 3_000_000}))
    machine.plant("flip", on=uuid(1), nth=3)
    run = machine.run("suites/l10/test_power_steps.py")
    assert run.causes() == {
        ("fail", "steps.errors", "GPU 1"),
        ("error", "steps.swing", "GPU 0"),
        *brakes,
    }


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ({"dcgm.1": "Fail"}, {("fail", "dcgm.memory", "GPU 6")}),
        ({"dcgm.0": "Skip"}, {("error", "dcgm.not_run", "GPU 7")}),
        ({"dcgm_stopped": 1}, {("error", "dcgm.not_run", "")}),
        (
            {"dcgm.0": "Fail 55 ECC is off", "dcgm.1": "Fail 58 A memory mismatch was detected"},
            {("error", "dcgm.memory", "GPU 7"), ("fail", "dcgm.memory", "GPU 6")},
        ),
        ({"busy.2": 1}, {("error", "gpu.busy", "GPU 2")}),
    ],
)
def test_dcgm_is_joined_on_uuid_and_silence_is_no_pass(bench, nvml, settings, causes):
    bench.fit_gpus(nvml, 8, **settings)
    bench.gpu_profile(lengths={"dcgm_level": 2})
    assert bench.run("suites/l10/test_dcgm.py").causes() == causes


def test_an_allowance_does_not_cover_a_gpu_that_dcgm_skipped(bench, nvml):
    bench.fit_gpus(nvml, 2, **{"dcgm.0": "Skip", "dcgm.1": "Fail"})
    bench.gpu_profile(count=2, lengths={"dcgm_level": 2}, gates={"dcgm.diag": {"max": 1}})
    assert bench.run("suites/l10/test_dcgm.py").causes() == {("error", "dcgm.not_run", "GPU 1")}


@pytest.mark.cold("head", "worker", "agent")
def test_an_interrupted_run_lets_dcgmi_stop_its_diagnostic(machine, nvml):
    machine.fit_gpus(nvml, 1, dcgm_is_slow=1)
    machine.gpu_profile(count=1)
    head, diagnostic = (
        machine.start("suites/l10/test_dcgm.py"),
        machine.hardware.driver / "diagnostic",
    )
    wait_until(diagnostic.exists)
    head.send_signal(signal.SIGINT)
    machine.finish(head)
    assert not diagnostic.exists()
