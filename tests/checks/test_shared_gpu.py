"""The part of `make gpu-check` in which servers share one GPU, with gloo in place of NCCL."""

import json
import sys

import pytest
from machine import LAB, Outcome
from nccl_logs import OVER_SOCKETS

BURN_IN = [sys.executable, LAB.parent.parent / "benchmarks/shared_gpu/burn_in.py"]
RECORD = "<nvidia_smi_log/>"


def burn_in(machine, level):
    nvidia_smi = f"#!/bin/sh\n[ \"$*\" = '-q -x' ] && printf '{RECORD}' || echo '==NVSMI LOG=='"
    (machine.hardware.tools / "nvidia-smi").write_text(nvidia_smi)
    run = machine.finish(machine.spawn([*BURN_IN, level, "--out=out", "--captures=captures"]))
    return Outcome(run.code, run.text, machine.path / "out")


@pytest.mark.long
@pytest.mark.cold("agent", "probes")  # which the benchmark's own sitecustomize changes
@pytest.mark.parametrize(
    ("level", "target", "gates"),
    [
        ("l11", "shared-gpu", {"rack.all_reduce.efficiency", "rack.load.errors"}),
        ("l12", "cluster", {"soak.efficiency", "cluster.training.replicas"}),
    ],
)
def test_two_servers_pass_on_one_gpu_and_leave_their_records(machine, nvml, level, target, gates):
    machine.plant("light_load")
    machine.fit_gpus(nvml, 2)
    machine.plant("nccl_logs", log=OVER_SOCKETS)
    machine.plant("seen_by_the_driver", notes=str(machine.path / "ranks"))
    run = burn_in(machine, level)
    assert (run.code, run.servers) == (0, {"server1": "pass", "server2": "pass"})
    assert gates <= {gate for gate, outcome in run.by_gate(target).items() if outcome == "pass"}
    ranks = {tuple(json.loads(line)) for line in (machine.path / "ranks").open()}
    assert ranks == {(host, "GPU-5ca1ab1e-0", "=lo") for host in run.servers}
    captures = machine.path / "captures"
    assert (captures / "nvidia-smi/h100-80gb-hbm3.xml").read_text() == RECORD
    logs = [file.read_text() for file in captures.glob("nccl/tcp/*.log")]
    assert logs == [OVER_SOCKETS] * (level == "l12")


def test_a_gpu_that_someone_else_uses_is_left_alone(machine, nvml):
    machine.fit_gpus(nvml, 1, busy=1)
    run = burn_in(machine, "l11")
    assert (run.code, run.folder.exists()) == (1, False)
    assert "4242" in run.text
