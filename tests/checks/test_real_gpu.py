"""Whole burn-ins on this machine's NVIDIA GPUs."""

import csv
import io
import re
import signal
import sys

import pytest
from machine import wait_until

pytestmark = pytest.mark.real_gpu

BF16 = ("suites/l10/test_compute.py", "-k", "bf16", "--burnin-gpus=0")


def test_a_flipped_bit_fails_the_gpu_by_its_address(machine):
    machine.profile("generic-gpu", types=["bf16"], lengths={"compute_per_type": "1s"})
    machine.plant("flip", bit=9, nth=20)
    run = machine.run(*BF16)
    (failure,) = run.target["failures"]
    assert failure["signature"] == "compute.repeat.bf16"
    assert "row 3, column 5" in failure["message"]
    assert re.search(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.0\)", failure["parts"][0])
    assert "temperature" in run.attachments("test_products_repeat[bf16]")["burn-counters.csv"]


def test_the_watch_samples_a_real_load(machine):
    lengths = {"compute_per_type": "3s", "power_step": "1.5s"}
    machine.profile("generic-gpu", types=["bf16"], lengths=lengths)
    run = machine.run(
        "suites/l10", "-k", "drew_full_power or steep or core_temp", "--burnin-gpus=0"
    )
    assert set(run.outcomes.values()) == {"pass"}
    telemetry = run.attachments("test_core_temperature[core]")["burn-telemetry.csv"]
    rows = [row for row in csv.DictReader(io.StringIO(telemetry)) if row["phase"] == "bf16"]
    for column in ("temperature_c", "power_w", "clock_mhz", "speed"):
        assert any(row[column] for row in rows)


def test_a_workload_sees_only_its_own_gpu_and_its_own_bad_kernel_condemns_nothing(machine):
    machine.checks("""
        def uuid(device):
            import torch
            return [torch.cuda.device_count(), str(torch.cuda.get_device_properties(device).uuid)]

        def out_of_bounds(device):
            import torch
            return torch.zeros(4, device=device)[torch.tensor([99], device=device)].item()

        def test_pinned(gpus):
            assert gpus.run(uuid) == {gpu: [1, gpu.uuid.removeprefix("GPU-")] for gpu in gpus}

        def test_bad_kernel(gpus):
            gpus[0].run(out_of_bounds)
    """)
    run = machine.run("test_site.py")
    assert run.outcomes == {"test_pinned": "pass", "test_bad_kernel": "error"}


def test_a_gpu_that_someone_else_uses_is_an_error(machine):
    hold = "import torch, time; torch.zeros(1).cuda(); print(flush=True); time.sleep(120)"
    machine.env.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="0")
    machine.spawn([sys.executable, "-c", hold]).stdout.readline()
    run = machine.run(*BF16)
    assert (run.verdict, run.signatures("errors")) == ("error", {"gpu.busy"})


def test_a_killed_pytest_leaves_no_load_on_the_gpu(machine):
    machine.profile("generic-gpu", types=["bf16"], lengths={"compute_per_type": "5m"})
    head = machine.start(*BF16)
    assert any("TFLOP/s" in line for line in head.stdout)
    head.send_signal(signal.SIGKILL)
    wait_until(lambda: not machine.processes(), seconds=15)
