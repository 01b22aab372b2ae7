"""DCGM's diagnostic, with a stand-in dcgmi."""

import signal

import pytest
from machine import wait_until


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
